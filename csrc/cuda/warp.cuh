// A warp takes one node, and walks its links in a fixed order. No kernel needs atomics or shared memory.
#pragma once

#ifndef AMGN_HOST_SHIM
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#include "../abi.h"

constexpr int kWarp = 32;
constexpr int kWarpsABlock = 4;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int64_t warp() { return (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / kWarp; }

__device__ inline float warp_sum(float x) {
  for (int step = kWarp / 2; step; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
  return x;
}

__device__ inline float warp_max(float x) {
  for (int step = kWarp / 2; step; step /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

// Starts at least this many warps.
template <class... Arguments>
cudaError_t launch(void (*kernel)(Arguments...), int64_t warps, cudaStream_t stream, Arguments... arguments) {
  const int64_t blocks = (warps + kWarpsABlock - 1) / kWarpsABlock;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* pointers[] = {&arguments...};
  return cudaLaunchKernel(kernel, blocks, kWarpsABlock * kWarp, pointers, 0, stream);
}

// Calls run(T()) with the element type of this dtype.
template <class Run>
cudaError_t with_type(Dtype dtype, Run run) {
  if (dtype == kFloat16) return run(__half());
  if (dtype == kBfloat16) return run(__nv_bfloat16());
  return run(float());
}
