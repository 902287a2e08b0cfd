target_sources(_native PRIVATE
  gemm/left_e4m3.cu  # The slowest to compile come first.
  gemm/left_e5m2.cu
  gemm/ragged.cu
  gemm/launch.cc
  gemm/plan.cc
  bf16_gemm.cc
  cublaslt.cc
  fp8_gemm_cublaslt.cu
  fp8_gemm_cuda.cc
  groups.cu
  module.cc
  quantize.cu
  quantize_swiglu.cu
  ragged_gemm.cc
  ragged_quantize.cc
  split.cu)
