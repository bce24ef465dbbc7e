// HyperGrid's gated matrix-vector product: a warp reads one row of the weight once, for up to eight tokens.
#include "lanes.cuh"

namespace pk::cuda {
namespace {

constexpr int GRID_WARPS = 4, TOKENS = 8;

template <class T>
__global__ void __launch_bounds__(GRID_WARPS* LANES) grid_kernel(GridCall a) {
  using P = Pack<T>;
  const Index row = Index(blockIdx.x) * GRID_WARPS + threadIdx.x / LANES, first = Index(blockIdx.y) * TOKENS;
  if (row >= a.out) return;  // a whole warp
  const int lane = threadIdx.x % LANES, edge = int(a.in / a.cols);
  const int count = int(a.tokens - first < TOKENS ? a.tokens - first : TOKENS);
  const T *weight = reinterpret_cast<const T*>(a.weight) + row * a.in,
          *x = reinterpret_cast<const T*>(a.x) + first * a.in;
  const float* gate = a.gate + (first * a.rows + row / (a.out / a.rows)) * a.cols;

  float sums[TOKENS] = {};
  for (int k = lane * P::N; k < a.in; k += LANES * P::N) {
    const P w = P::load(weight + k);
    const bool one_block = k / edge == (k + P::N - 1) / edge;
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) {
      if (t >= count) continue;
      const float* own = gate + t * a.rows * a.cols;
      P values = P::load(x + t * a.in + k);
      if (!one_block)
#pragma unroll
        for (int i = 0; i < P::N; ++i) values.at[i] *= own[(k + i) / edge];
      sums[t] += values.dot(w) * (one_block ? own[k / edge] : 1);
    }
  }
  const float bias = a.bias ? float(reinterpret_cast<const T*>(a.bias)[row]) : 0;
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    if (t >= count) continue;
    const float sum = warp_sum(sums[t]);
    if (lane == 0) reinterpret_cast<T*>(a.y)[(first + t) * a.out + row] = T(sum + bias);
  }
}

}  // namespace

const char* hypergrid_linear(const GridCall& a, Queue queue) {
  return with_type(a.dtype, [&](auto type) {
    const dim3 grid(blocks_for(a.out, GRID_WARPS), blocks_for(a.tokens, TOKENS));
    return launch(grid_kernel<decltype(type)>, grid, GRID_WARPS * LANES, queue, a);
  });
}

}  // namespace pk::cuda
