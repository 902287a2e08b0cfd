// Turns bad buffers and failed CUDA calls into errors that XLA raises in Python.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/common/blocks.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxbf16::Blocking);

#define RETURN_IF_ERROR(expression)                                          \
  do {                                                                       \
    if (xla::ffi::Error error = (expression); error.failure()) return error; \
  } while (false)

namespace jaxbf16 {

namespace ffi = xla::ffi;

using Shape = std::vector<int64_t>;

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

inline Shape ShapeOf(const ffi::AnyBuffer& buffer) {
  return Shape(buffer.dimensions().begin(), buffer.dimensions().end());
}

inline ffi::Error CheckRank(std::string_view what, const ffi::AnyBuffer& buffer, size_t rank) {
  if (buffer.dimensions().size() == rank) return ffi::Error::Success();
  return Invalid(what, " must have ", rank, " axes, got shape ", Listed(buffer.dimensions()));
}

inline ffi::Error CheckBuffer(std::string_view what, const ffi::AnyBuffer& buffer,
                              std::initializer_list<ffi::DataType> types, const Shape& shape) {
  if (std::find(types.begin(), types.end(), buffer.element_type()) == types.end()) {
    return Invalid(what, " must have a dtype in ", Listed(types), ", got ", buffer.element_type());
  }
  if (ShapeOf(buffer) != shape) {
    return Invalid(what, " must have shape ", Listed(shape), ", got ", Listed(buffer.dimensions()));
  }
  return ffi::Error::Success();
}

inline ffi::Error CheckCuda(std::string_view what, cudaError_t status) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(Concat("jaxbf16 ", what, ": ", cudaGetErrorString(status)));
}

// A program can be lowered on one machine and run on another, so each handler asks again.
inline ffi::Error CheckHopper(std::string_view op, int device) {
  int major = 0, minor = 0;
  RETURN_IF_ERROR(
      CheckCuda(op, cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)));
  RETURN_IF_ERROR(
      CheckCuda(op, cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device)));
  if (major == 9 && minor == 0) return ffi::Error::Success();
  return Invalid(op, ": needs compute capability 9.0, got ", major, ".", minor,
                 "; use backend=\"xla\"");
}

inline ffi::Error CountMultiprocessors(std::string_view op, int device, int& count) {
  return CheckCuda(op, cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
}

}  // namespace jaxbf16
