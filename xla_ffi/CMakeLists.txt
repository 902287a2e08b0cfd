target_include_directories(_native PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_sources(_native PRIVATE
  kernels/sm90_gemm/launch_dense_e4m3.cu  # The slowest to compile come first.
  kernels/sm90_gemm/launch_dense_e5m2.cu
  kernels/sm90_gemm/launch_grouped.cu
  kernels/sm90_gemm/launch.cc
  kernels/sm90_gemm/plan.cc
  handlers/bf16_gemm.cc
  cublaslt/matmul.cc
  handlers/fp8_gemm_cublaslt.cu
  handlers/fp8_gemm_cuda.cc
  kernels/common/groups.cu
  module.cc
  handlers/quantize.cu
  kernels/quantize/swiglu.cu
  handlers/grouped_gemm.cc
  handlers/grouped_quantize.cc
  handlers/split.cu)
