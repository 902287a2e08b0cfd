// Builds the errors that XLA raises in Python.
#pragma once

#include <cuda_runtime_api.h>

#include <sstream>
#include <string>
#include <string_view>

#include "xla/ffi/api/ffi.h"

#define RETURN_IF_ERROR(expression)                                          \
  do {                                                                       \
    if (xla::ffi::Error error = (expression); error.failure()) return error; \
  } while (false)

namespace jaxbf16 {

namespace ffi = xla::ffi;

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename Items>
std::string Listed(const Items& items) {
  std::string text;
  for (const auto& item : items) text += Concat(text.empty() ? "" : ", ", item);
  return "[" + text + "]";
}

template <typename... Parts>
ffi::Error Invalid(const Parts&... parts) {
  return ffi::Error::InvalidArgument(Concat("jaxbf16 ", parts...));
}

inline ffi::Error CheckCuda(std::string_view what, cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(Concat("jaxbf16 ", what, ": ", cudaGetErrorString(status)));
}

}  // namespace jaxbf16
