// The handler that quantizes a SwiGLU's product, or its two gradients, and never stores them wide.
//
// It takes gate[G, R, C] and up in bf16, and for the gradients that of the product too. Each is
// computed in float32 and rounded to bf16, as if it had been stored.
#include "handlers/handlers.h"
#include "kernels/quantize/tile.cuh"

namespace jaxbf16::quantize {
namespace {

using Pair = __nv_bfloat162;
using Row = Octet<Pair>;
using Patch = Row[kPatch];

__device__ float Sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// The compiler must not see through this, or it would keep the float32 values too, and spill.
__device__ Pair Rounded(float x, float y) {
  Pair pair = __floats2bfloat162_rn(x, y);
  asm volatile("" : "+r"(reinterpret_cast<uint32_t&>(pair)));
  return pair;
}

// Few blocks fit on a multiprocessor, and memory would idle while they compute. So each asks L2 for
// a tile that starts a little later.
__device__ void PrefetchLaterTile(const Problem& p, Grid grid,
                                  std::initializer_list<const void*> arrays) {
  constexpr uint32_t kAhead = 100;  // From 200 on, it did more harm than good.
  const uint32_t later = blockIdx.x + kAhead, down = later / grid.across;
  const int64_t row = down % grid.down * int64_t{kBlock} + threadIdx.x / 2;
  const int64_t column = later % grid.across * int64_t{kBlock} + threadIdx.x % 2 * kBlock / 2;
  if (later >= grid.tiles || row >= p.rows || column >= p.columns) return;
  const int64_t offset = (down / grid.down * p.rows + row) * p.columns + column;
#pragma unroll
  for (const void* array : arrays) {
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(static_cast<const __nv_bfloat16*>(array) + offset));
  }
}

// `p` has the gate, and the product's outputs.
template <__nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, 3)
    Product(const Problem p, const void* x_up, Grid grid) {
  __shared__ Shared shared;
  const Tile tile(p, grid);
  Patch h;
  const auto multiply = [&](int i, const Row& gate, const Row& up) {
#pragma unroll
    for (int j = 0; j < kOctet / 2; ++j) {
      const float2 g = Widen(gate.pairs[j]), u = Widen(up.pairs[j]);
      h[i].pairs[j] = Rounded(g.x * Sigmoid(g.x) * u.x, g.y * Sigmoid(g.y) * u.y);
    }
  };
  tile.Read<Pair>(p, multiply, p.x, x_up);
  PrefetchLaterTile(p, grid, {p.x, x_up});
  Write<kFormat>(p, tile, h, shared);
}

// Each problem has one input, and the outputs of its gradient.
template <__nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, 2)
    Gradients(const Problem of_gate, const Problem of_up, const void* x_dh, Grid grid) {
  __shared__ Shared shared[2];  // One each, for `Write` does not end with a barrier.
  const Tile tile(of_gate, grid);
  Patch d_gate, d_up;
  const auto differentiate = [&](int i, const Row& gate, const Row& up, const Row& dh) {
#pragma unroll
    for (int j = 0; j < kOctet / 2; ++j) {
      const float2 g = Widen(gate.pairs[j]), u = Widen(up.pairs[j]), d = Widen(dh.pairs[j]);
      const float2 s = {Sigmoid(g.x), Sigmoid(g.y)};
      d_gate[i].pairs[j] = Rounded(d.x * u.x * (s.x * (1 + g.x * (1 - s.x))),
                                   d.y * u.y * (s.y * (1 + g.y * (1 - s.y))));
      d_up[i].pairs[j] = Rounded(d.x * (g.x * s.x), d.y * (g.y * s.y));
    }
  };
  tile.Read<Pair>(of_gate, differentiate, of_gate.x, of_up.x, x_dh);
  PrefetchLaterTile(of_gate, grid, {of_gate.x, of_up.x, x_dh});
  Write<kFormat>(of_gate, tile, d_gate, shared[0]);
  Write<kFormat>(of_up, tile, d_up, shared[1]);
}

ffi::Error QuantizeSwiglu(cudaStream_t stream, int32_t device, ffi::AnyBuffer gate,
                          ffi::AnyBuffer up, ffi::RemainingArgs gradient,
                          ffi::RemainingRets results, Blocking row_major, Blocking column_major,
                          bool e5m2, bool power_of_two) {
  RETURN_IF_ERROR(CheckHopper("swiglu", device));
  RETURN_IF_ERROR(CheckRank("swiglu: gate", gate, 3));
  const Shape shape = ShapeOf(gate);
  RETURN_IF_ERROR(CheckBuffer("swiglu: gate", gate, {ffi::BF16}, shape));
  RETURN_IF_ERROR(CheckBuffer("swiglu: up", up, {ffi::BF16}, shape));
  if (gradient.size() > 1) {
    return Invalid("swiglu: needs 2 or 3 operands, got ", 2 + gradient.size());
  }
  Problem first = ProblemFor(gate, power_of_two), second = ProblemFor(up, power_of_two);
  Grid grid;
  RETURN_IF_ERROR(GridFor(first, shape[0], grid));

  if (gradient.empty()) {
    RETURN_IF_ERROR(TakeOutputs(results, shape[0], e5m2, row_major, column_major, {&first}));
    const auto kernel = e5m2 ? Product<__NV_E5M2> : Product<__NV_E4M3>;
    if (grid.tiles) kernel<<<grid.tiles, kThreads, 0, stream>>>(first, second.x, grid);
  } else {
    const auto dh = gradient.get<ffi::AnyBuffer>(0);
    if (dh.has_error()) return dh.error();
    RETURN_IF_ERROR(CheckBuffer("swiglu: the gradient", *dh, {ffi::BF16}, shape));
    RETURN_IF_ERROR(
        TakeOutputs(results, shape[0], e5m2, row_major, column_major, {&first, &second}));
    const auto kernel = e5m2 ? Gradients<__NV_E5M2> : Gradients<__NV_E4M3>;
    if (grid.tiles)
      kernel<<<grid.tiles, kThreads, 0, stream>>>(first, second, dh->untyped_data(), grid);
  }
  return CheckCuda("swiglu", cudaGetLastError());
}

}  // namespace

DEFINE_HANDLER(Jaxbf16QuantizeSwiglu, QuantizeSwiglu,
               BindStreamAndDevice()
                   .Arg<ffi::AnyBuffer>()  // gate
                   .Arg<ffi::AnyBuffer>()  // up
                   .RemainingArgs()        // gradient
                   .RemainingRets()
                   .Attr<Blocking>("row_major")
                   .Attr<Blocking>("column_major")
                   .Attr<bool>("e5m2")
                   .Attr<bool>("power_of_two"));

}  // namespace jaxbf16::quantize
