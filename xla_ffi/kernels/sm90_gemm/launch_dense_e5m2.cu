// The kernels whose left operand is in e5m2.
#include "kernels/sm90_gemm/launch.cuh"

namespace jaxbf16::gemm {

template cudaError_t LaunchIn<Type::kE5M2, Type::kE4M3>(const Problem&, const Plan&, cudaStream_t);
template cudaError_t LaunchIn<Type::kE5M2, Type::kE5M2>(const Problem&, const Plan&, cudaStream_t);

}  // namespace jaxbf16::gemm
