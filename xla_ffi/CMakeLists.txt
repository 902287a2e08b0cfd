target_include_directories(_native PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

target_sources(_native PRIVATE
  # These are the slowest to compile, so they start first.
  kernels/sm90_gemm/launch_dense_e4m3.cu
  kernels/sm90_gemm/launch_dense_e5m2.cu
  kernels/sm90_gemm/launch_grouped.cu
  kernels/sm90_gemm/launch_fused.cu
  kernels/sm90_gemm/launch_experts.cu

  cublaslt/matmul.cc
  cublaslt/pad_rows.cu
  handlers/bf16_gemm.cc
  handlers/expert_gemms.cc
  handlers/experts.cc
  handlers/few_tokens.cc
  handlers/fp8_gemm_cublaslt.cc
  handlers/fp8_gemm_cuda.cc
  handlers/fused_gemm.cc
  handlers/grouped_gemm.cc
  handlers/grouped_quantize.cc
  handlers/measure.cc
  handlers/quantize.cc
  handlers/split.cc
  kernels/common/groups.cu
  kernels/experts/combine.cu
  kernels/experts/few_tokens.cu
  kernels/experts/requantize.cu
  kernels/experts/sort.cu
  kernels/quantize/measure.cu
  kernels/quantize/quantize.cu
  kernels/quantize/softmax.cu
  kernels/quantize/swiglu.cu
  kernels/sm90_gemm/launch_balanced.cu
  kernels/sm90_gemm/launch_few_tokens.cu
  kernels/sm90_gemm/plan.cc
  kernels/split/split.cu
  module.cc)
