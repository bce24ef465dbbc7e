// The gathered low-rank update of one token: its warps share out the ranks, and then its threads the outputs.
#include "lanes.cuh"

namespace pk::cuda {
namespace {

constexpr int GATHERED_THREADS = 256;

__device__ __forceinline__ float activated(Activation activation, float z) {
  if (activation == Activation::relu) return z < 0 ? 0 : z;
  if (activation == Activation::gelu) return 0.5f * z * (1 + erff(z * 0.70710678f));
  return activation == Activation::silu ? z / (1 + expf(-z)) : z;
}

// A wide output takes several blocks. Each finds the activations again, which costs less than a second launch.
template <class T>
__global__ void __launch_bounds__(GATHERED_THREADS) gathered_kernel(GatheredCall a) {
  using P = Pack<T>;
  __shared__ float hidden[MAX_RANK];
  const Index token = blockIdx.x, id = a.ids[token];
  const Segment s = id >= 0 && id < a.adapters ? a.table[id] : Segment{};
  const int lane = threadIdx.x % LANES;
  const T* x = reinterpret_cast<const T*>(a.x) + token * a.in;
  for (int r = threadIdx.x / LANES; r < s.rank; r += GATHERED_THREADS / LANES) {
    const T* down = reinterpret_cast<const T*>(a.down) + (Index(s.start) + r) * a.in;
    float sum = 0;
#pragma unroll 4
    for (Index k = lane * P::N; k < a.in; k += LANES * P::N) sum += P::load(x + k).dot(P::load(down + k));
    sum = warp_sum(sum) + (a.down_bias ? a.down_bias[id * a.hidden_width + r] : 0);
    if (lane == 0) hidden[r] = activated(Activation(s.activation), sum);
  }
  __syncthreads();

  const Index col = (Index(blockIdx.y) * GATHERED_THREADS + threadIdx.x) * P::N;
  if (col >= a.out_width) return;
  const T* up = reinterpret_cast<const T*>(a.up) + s.start * a.out_width + col;
  P sum{};
#pragma unroll 4
  for (int r = 0; r < s.rank; ++r) sum.add(hidden[r], P::load(up + r * a.out_width));
  if (a.up_bias && s.rank) sum.add(1, P::load(reinterpret_cast<const T*>(a.up_bias) + id * a.out_width + col));
  if (a.residual) sum.add(1, P::load(reinterpret_cast<const T*>(a.residual) + token * a.out_width + col));
  sum.store(reinterpret_cast<T*>(a.out) + token * a.out_width + col);
}

}  // namespace

const char* gathered_low_rank(const GatheredCall& a, Queue queue) {
  return with_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    const dim3 grid(unsigned(a.tokens), blocks_for(a.out_width, GATHERED_THREADS * Pack<T>::N));
    return launch(gathered_kernel<T>, grid, GATHERED_THREADS, queue, a);
  });
}

}  // namespace pk::cuda
