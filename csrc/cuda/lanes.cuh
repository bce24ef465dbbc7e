// What the CUDA kernels share: 16-byte loads and stores as float32, warp reductions, and launching.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "api.h"

namespace pk::cuda {

constexpr int LANES = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

// The elements of 16 bytes.
template <class T>
struct Pack {
  static constexpr int N = 16 / sizeof(T);
  float at[N];

  static __device__ __forceinline__ Pack load(const T* from) {
    const uint4 raw = *reinterpret_cast<const uint4*>(from);
    T items[N];
    memcpy(items, &raw, sizeof raw);
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = float(items[i]);
    return pack;
  }

  __device__ __forceinline__ void store(T* to) const {
    T items[N];
#pragma unroll
    for (int i = 0; i < N; ++i) items[i] = T(at[i]);
    uint4 raw;
    memcpy(&raw, items, sizeof raw);
    *reinterpret_cast<uint4*>(to) = raw;
  }

  __device__ __forceinline__ float dot(const Pack& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += at[i] * other.at[i];
    return sum;
  }

  __device__ __forceinline__ void add(float factor, const Pack& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] += factor * other.at[i];
  }

  __device__ __forceinline__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] *= factor;
  }
};

__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

__device__ __forceinline__ float warp_max(float x) {
#pragma unroll
  for (int step = LANES / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

inline unsigned blocks_for(Index count, Index each) { return unsigned((count + each - 1) / each); }

// Calls `body` with a value of the type that stands for a dtype.
template <class Body>
const char* with_type(DType dtype, Body body) {
  return dtype == DType::float32 ? body(float{}) : dtype == DType::bfloat16 ? body(__nv_bfloat16{}) : body(__half{});
}

// torch has made the device current. This runtime is linked statically, and is told as well.
template <class Call>
const char* launch(void (*kernel)(Call), dim3 grid, int threads, Queue queue, const Call& call) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid, config.blockDim = dim3(threads), config.stream = static_cast<cudaStream_t>(queue.stream);
  cudaError_t error = cudaSetDevice(queue.device);
  if (error == cudaSuccess) error = cudaLaunchKernelEx(&config, kernel, call);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace pk::cuda
