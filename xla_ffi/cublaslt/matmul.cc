#include "cublaslt/matmul.h"

#include <map>
#include <mutex>

namespace jaxbf16::cublaslt {
namespace {

constexpr size_t kOldestVersion = 120900;  // This version added scales for 128-element blocks.
constexpr uintptr_t kFullAlignment = 256;

ffi::Error Check(std::string_view what, cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return ffi::Error::Success();
  return ffi::Error::Internal(
      Concat("jaxbf16: cuBLASLt failed to ", what, ": ", cublasLtGetStatusString(status)));
}

// Descriptors hold pointers, so threads cannot share them. Each call builds its own on the stack.
struct Descriptors {
  cublasLtMatmulDescOpaque_t matmul;
  cublasLtMatrixLayoutOpaque_t a, b, out;

  template <typename T>
  ffi::Error Set(cublasLtMatmulDescAttributes_t attribute, T value) {
    return Check("set an attribute",
                 cublasLtMatmulDescSetAttribute(&matmul, attribute, &value, sizeof value));
  }
};

cublasLtEpilogue_t EpilogueOf(const Gemm& gemm) {
  if (gemm.bias) return gemm.gelu ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_BIAS;
  return gemm.gelu ? CUBLASLT_EPILOGUE_GELU : CUBLASLT_EPILOGUE_DEFAULT;
}

// cuBLASLt is column-major, so it computes out.T = b @ a.T: its A is our b, and its B our a.
ffi::Error Describe(const Gemm& gemm, Descriptors& d) {
  const auto layout = [&](auto& matrix, cudaDataType type, int64_t minor, int64_t major,
                          bool swap) {
    if (swap) std::swap(minor, major);
    const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
      return Check("set an attribute",
                   cublasLtMatrixLayoutSetAttribute(&matrix, attribute, &value, sizeof value));
    };
    RETURN_IF_ERROR(
        Check("describe a matrix", cublasLtMatrixLayoutInit(&matrix, type, minor, major, minor)));
    if (gemm.batch == 1) return ffi::Error::Success();
    RETURN_IF_ERROR(set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, gemm.batch));
    return set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, minor * major);
  };
  RETURN_IF_ERROR(layout(d.b, gemm.b.type, gemm.k, gemm.n, gemm.b.swapped));
  RETURN_IF_ERROR(layout(d.a, gemm.a.type, gemm.k, gemm.m, gemm.a.swapped));
  RETURN_IF_ERROR(layout(d.out, gemm.out_type, gemm.n, gemm.m, false));
  RETURN_IF_ERROR(Check("describe the matmul",
                        cublasLtMatmulDescInit(&d.matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F)));
  RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.b.swapped ? CUBLAS_OP_N : CUBLAS_OP_T));
  RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.a.swapped ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (gemm.a.scales) {
    RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, gemm.b.scale_mode));
    RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, gemm.b.scales));
    RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, gemm.a.scale_mode));
    RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, gemm.a.scales));
  }
  RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, gemm.sm_count));
  RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(gemm)));
  if (gemm.bias) {
    RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias));
    RETURN_IF_ERROR(d.Set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, gemm.bias_type));
  }
  return ffi::Error::Success();
}

// Returns the largest power of two, up to kFullAlignment, that divides every address.
template <typename... Pointers>
uint32_t AlignmentOf(Pointers... pointers) {
  const uintptr_t bits = (kFullAlignment | ... | reinterpret_cast<uintptr_t>(pointers));
  return bits & -bits;
}

uint32_t AlignmentOf(const Gemm& gemm) {
  return AlignmentOf(gemm.a.values, gemm.b.values, gemm.out, gemm.addend, gemm.bias);
}

// Of the reduction schemes for split-K, only COMPUTE_TYPE promises float32.
uint32_t SchemesOf(const Gemm& gemm) {
  return gemm.bf16_reduction ? CUBLASLT_REDUCTION_SCHEME_MASK
                             : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
}

// Creating a handle allocates, which a capturing thread may do only in relaxed mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Plan {
  cublasLtHandle_t handle;
  cublasLtMatmulAlgo_t algorithm;
};

uint32_t ConfigOf(const cublasLtMatmulAlgo_t& algorithm,
                  cublasLtMatmulAlgoConfigAttributes_t name) {
  uint32_t value = 0;
  cublasLtMatmulAlgoConfigGetAttribute(&algorithm, name, &value, sizeof value, nullptr);
  return value;
}

// Chooses among the heuristic's results by rule. Timing them would make the bits vary between runs.
ffi::Error ChooseAlgorithm(const Gemm& gemm, Descriptors& d, size_t workspace_size, Plan& plan) {
  cublasLtMatmulPreferenceOpaque_t preference;
  RETURN_IF_ERROR(Check("make a preference", cublasLtMatmulPreferenceInit(&preference)));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return Check("set a preference", cublasLtMatmulPreferenceSetAttribute(&preference, attribute,
                                                                          &value, sizeof value));
  };
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_size}));
  RETURN_IF_ERROR(prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, SchemesOf(gemm)));
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    RETURN_IF_ERROR(prefer(matrix, AlignmentOf(gemm)));
  }

  std::array<cublasLtMatmulHeuristicResult_t, 8> candidates;
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(plan.handle, &d.matmul, &d.b, &d.a, &d.out, &d.out,
                                     &preference, candidates.size(), candidates.data(), &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
    return Invalid("found no cuBLASLt algorithm for M=", gemm.m, ", N=", gemm.n, ", K=", gemm.k,
                   " (", cublasLtGetStatusString(status), "); use backend=\"xla\"");
  }
  plan.algorithm = candidates[0].algo;

  // On large bf16 GEMMs under sustained load, the heuristic's first choice of a 320x128 tile is
  // about 5% slower than a 176x128 one.
  const bool plain_bf16 = gemm.a.type == CUDA_R_16BF && !gemm.a.swapped && !gemm.b.swapped;
  if (plain_bf16 &&
      ConfigOf(candidates[0].algo, CUBLASLT_ALGO_CONFIG_TILE_ID) == CUBLASLT_MATMUL_TILE_320x128) {
    for (int i = found - 1; i > 0; --i) {
      if (ConfigOf(candidates[i].algo, CUBLASLT_ALGO_CONFIG_TILE_ID) ==
          CUBLASLT_MATMUL_TILE_176x128)
        plan.algorithm = candidates[i].algo;
    }
  }
  return ffi::Error::Success();
}

// Entries live as long as the process: one handle for each device, and some 250 bytes for each
// problem.
class PlanCache {
 public:
  ffi::Error Get(const Gemm& gemm, Descriptors& d, size_t workspace_size, int device, Plan& plan) {
    const Key key = {gemm.m,
                     gemm.n,
                     gemm.k,
                     SchemesOf(gemm),
                     device,
                     gemm.batch,
                     gemm.a.swapped,
                     gemm.b.swapped,
                     gemm.a.type,
                     gemm.a.scale_mode,
                     gemm.b.type,
                     gemm.b.scale_mode,
                     gemm.out_type,
                     EpilogueOf(gemm),
                     gemm.bias_type,
                     gemm.sm_count,
                     AlignmentOf(gemm),
                     static_cast<int64_t>(workspace_size)};
    const std::lock_guard lock(mutex_);
    if (const auto cached = plans_.find(key); cached != plans_.end()) {
      plan = cached->second;
      return ffi::Error::Success();
    }
    const RelaxedCapture relaxed;
    RETURN_IF_ERROR(GetHandle(device, plan.handle));
    RETURN_IF_ERROR(ChooseAlgorithm(gemm, d, workspace_size, plan));
    plans_.emplace(key, plan);
    return ffi::Error::Success();
  }

  std::vector<std::array<int64_t, 5>> List() {
    const std::lock_guard lock(mutex_);
    std::vector<std::array<int64_t, 5>> listed;
    for (const auto& [key, plan] : plans_) {
      const uint32_t scheme = ConfigOf(plan.algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME);
      listed.push_back({key[0], key[1], key[2], key[3], scheme});
    }
    return listed;
  }

 private:
  using Key = std::array<int64_t, 18>;  // `List` reads the first four.

  ffi::Error GetHandle(int device, cublasLtHandle_t& handle) {
    if (handles_.count(device) == 0) {
      if (const size_t version = cublasLtGetVersion(); version < kOldestVersion) {
        return Invalid("needs cuBLASLt ", kOldestVersion, " or later, found ", version);
      }
      RETURN_IF_ERROR(Check("create a handle", cublasLtCreate(&handle)));
      handles_[device] = handle;
    }
    handle = handles_[device];
    return ffi::Error::Success();
  }

  std::mutex mutex_;
  std::map<int, cublasLtHandle_t> handles_;
  std::map<Key, Plan> plans_;
};

PlanCache& Cache() {
  static auto& cache = *new PlanCache;  // Never destroyed: XLA's threads can outlive main.
  return cache;
}

}  // namespace

std::vector<std::array<int64_t, 5>> CachedPlans() { return Cache().List(); }

ffi::Error Run(const Gemm& gemm, Workspace workspace, int device, cudaStream_t stream) {
  Descriptors d;
  RETURN_IF_ERROR(Describe(gemm, d));
  Plan plan;
  RETURN_IF_ERROR(Cache().Get(gemm, d, workspace.size, device, plan));

  const float alpha = 1, beta = gemm.addend ? 1 : 0;
  return Check("multiply",
               cublasLtMatmul(plan.handle, &d.matmul, &alpha, gemm.b.values, &d.b, gemm.a.values,
                              &d.a, &beta, gemm.addend ? gemm.addend : gemm.out, &d.out, gemm.out,
                              &d.out, &plan.algorithm, workspace.data, workspace.size, stream));
}

}  // namespace jaxbf16::cublaslt
