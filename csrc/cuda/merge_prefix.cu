// The prefix joins a finished attention: a warp takes one query's online softmax on, 32 of the prefix's keys at a time.
#include "lanes.cuh"

namespace pk::cuda {
namespace {

constexpr int MERGE_WARPS = 4;

template <class T>
__device__ __forceinline__ T* head_of(const Tensor& t, Index batch, Index head) {
  return reinterpret_cast<T*>(t.data) + batch * t.batch + head * t.head;
}

template <class T>
__global__ void __launch_bounds__(MERGE_WARPS* LANES, 4) merge_kernel(MergeCall a) {
  using P = Pack<T>;
  constexpr int SLICES = MAX_HEAD_SIZE / (LANES * P::N);  // of a head's result, for each lane
  const Index query = Index(blockIdx.x) * MERGE_WARPS + threadIdx.x / LANES;
  if (query >= a.B * a.H * a.Sq) return;  // a whole warp
  const int lane = threadIdx.x % LANES;
  const Index position = query % a.Sq, head = query / a.Sq % a.H, batch = query / a.Sq / a.H;
  const T* q = head_of<T>(a.q, batch, head) + position * a.q.row;
  const T* keys = head_of<T>(a.prefix_k, batch, head / (a.H / a.Hkv));
  const T* values = head_of<T>(a.prefix_v, batch, head / (a.H / a.Hkv));
  T* out = head_of<T>(a.out, batch, head) + position * a.out.row;

  P sums[SLICES] = {};
#pragma unroll
  for (int i = 0; i < SLICES; ++i)
    if ((i * LANES + lane) * P::N < a.D) sums[i] = P::load(out + (i * LANES + lane) * P::N);
  float top = a.lse[query], mass = 1;  // the real keys weigh 1 at their own lse
  for (Index first = 0; first < a.L; first += LANES) {
    const int count = int(a.L - first < LANES ? a.L - first : LANES);
    float score = 0;
    for (int d = 0; lane < count && d < a.D; d += P::N)
      score += P::load(q + d).dot(P::load(keys + (first + lane) * a.prefix_k.row + d));
    score = lane < count ? score * a.scale * 1.44269504f : -INFINITY;
    const float raised = fmaxf(top, warp_max(score)), decay = exp2f(top - raised), weight = exp2f(score - raised);
    top = raised, mass = mass * decay + warp_sum(weight);
#pragma unroll
    for (int i = 0; i < SLICES; ++i) sums[i].scale(decay);
    for (int j = 0; j < count; ++j) {
      const float shared = __shfl_sync(ALL_LANES, weight, j);
#pragma unroll
      for (int i = 0; i < SLICES; ++i)
        if ((i * LANES + lane) * P::N < a.D)
          sums[i].add(shared, P::load(values + (first + j) * a.prefix_v.row + (i * LANES + lane) * P::N));
    }
  }
#pragma unroll
  for (int i = 0; i < SLICES; ++i) {
    sums[i].scale(1 / mass);
    if ((i * LANES + lane) * P::N < a.D) sums[i].store(out + (i * LANES + lane) * P::N);
  }
  __syncwarp();
  if (lane == 0) a.lse[query] = top + log2f(mass);
}

}  // namespace

const char* merge_prefix(const MergeCall& a, Queue queue) {
  return with_type(a.q.dtype, [&](auto type) {
    const dim3 grid(blocks_for(a.B * a.H * a.Sq, MERGE_WARPS));
    return launch(merge_kernel<decltype(type)>, grid, MERGE_WARPS * LANES, queue, a);
  });
}

}  // namespace pk::cuda
