// The handler of `split`: x[G, R, nranks * W] and ranks[G] give out[G, R, W].
#include "kernels/split/split.h"

#include "handlers/checks.h"
#include "handlers/handlers.h"

namespace jaxbf16 {
namespace {

ffi::Error Split(cudaStream_t stream, int32_t device, ffi::AnyBuffer x, ffi::AnyBuffer ranks,
                 ffi::Result<ffi::AnyBuffer> out, int32_t nranks) {
  RETURN_IF_ERROR(CheckHopper("split", device));
  RETURN_IF_ERROR(CheckRank("split: x", x, 3));
  const int64_t batch = x.dimensions()[0], rows = x.dimensions()[1], length = x.dimensions()[2];
  if (nranks < 1 || length % nranks != 0) {
    return Invalid("split: nranks must divide the last axis, ", length, ", got ", nranks);
  }
  RETURN_IF_ERROR(CheckBuffer("split: ranks", ranks, {ffi::S32}, {batch}));
  RETURN_IF_ERROR(
      CheckBuffer("split: the result", *out, {x.element_type()}, {batch, rows, length / nranks}));
  if (out->element_count() == 0) return ffi::Error::Success();
  if (out->size_bytes() == 0) {
    return Invalid("split: x must have elements of whole bytes, got ", x.element_type());
  }
  if (reinterpret_cast<uintptr_t>(out->untyped_data()) % split::kVectorBytes != 0) {
    return Invalid("split: the result must be aligned to 16 bytes, got ", out->untyped_data());
  }

  const split::Problem problem{static_cast<const uint8_t*>(x.untyped_data()),
                               static_cast<uint8_t*>(out->untyped_data()),
                               ranks.typed_data<int32_t>(),
                               static_cast<uint64_t>(batch * rows),
                               static_cast<uint64_t>(rows),
                               length / nranks * ffi::ByteWidth(x.element_type()),
                               nranks};
  return CheckCuda("split", split::Launch(problem, stream));
}

}  // namespace

DEFINE_HANDLER(Jaxbf16Split, Split,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // x
                   .Arg<ffi::AnyBuffer>()  // ranks
                   .Ret<ffi::AnyBuffer>()  // out
                   .Attr<int32_t>("nranks"));

}  // namespace jaxbf16
