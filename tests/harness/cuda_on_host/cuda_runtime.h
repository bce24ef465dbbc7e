// As much of CUDA as csrc/cuda uses, on the host: a thread for each lane, and barriers. Blocks run in turn.
#pragma once

#include <pthread.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
struct alignas(16) uint4 {  // UBSan reports a load that a GPU would refuse
  uint32_t words[4];
};

typedef void* cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorInvalidDevice, cudaErrorInvalidConfiguration };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};
inline cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid configuration argument";
}

struct HostBlock {
  pthread_barrier_t all, between, warps[32];
  float exchanged[1024];
};
inline HostBlock host_block;
inline thread_local dim3 threadIdx, blockIdx;

inline void __syncthreads() { pthread_barrier_wait(&host_block.all); }
inline void __syncwarp() { pthread_barrier_wait(&host_block.warps[threadIdx.x / 32]); }
inline float __shfl_sync(unsigned, float value, int lane) {
  host_block.exchanged[threadIdx.x] = value;
  __syncwarp();
  value = host_block.exchanged[threadIdx.x / 32 * 32 + lane];
  __syncwarp();
  return value;
}
inline float __shfl_xor_sync(unsigned mask, float value, int step) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ step);
}

template <class Call>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Call), const Call& call) {
  const dim3 grid = config->gridDim;
  const unsigned threads = config->blockDim.x;
  if (!grid.x || !grid.y || grid.y > 65535 || threads > 1024 || threads % 32) return cudaErrorInvalidConfiguration;
  for (pthread_barrier_t* barrier : {&host_block.all, &host_block.between})
    pthread_barrier_init(barrier, nullptr, threads);
  for (pthread_barrier_t& warp : host_block.warps) pthread_barrier_init(&warp, nullptr, 32);
  std::vector<std::thread> lanes;
  for (unsigned thread = 0; thread < threads; ++thread)
    lanes.emplace_back([=] {
      for (unsigned block = grid.x * grid.y; block--;) {  // backwards, since no kernel may count on an order
        threadIdx = dim3(thread), blockIdx = dim3(block % grid.x, block / grid.x);
        kernel(call);
        pthread_barrier_wait(&host_block.between);
      }
    });
  for (std::thread& lane : lanes) lane.join();
  return cudaSuccess;
}
