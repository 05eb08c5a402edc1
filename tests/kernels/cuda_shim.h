// Enough of CUDA to run csrc/cuda on host threads: a thread for each lane of one warp.
#pragma once
#define AMGN_HOST_SHIM
#define AMGN_WARPS_A_BLOCK 1
#define __global__
#define __device__

#include <barrier>
#include <cmath>
#include <thread>
#include <vector>

#include "../../csrc/cpu/rows.h"

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;
inline constexpr Index blockDim{32};

// Each lane posts a value, and reads the others' after the barrier. Two boards let a fast lane go on.
inline std::barrier<> warp_barrier(32);
inline float boards[2][32];
inline thread_local int turn;

inline const float* exchange(float value) {
  float* board = boards[turn ^= 1];
  board[threadIdx.x] = value;
  warp_barrier.arrive_and_wait();
  return board;
}

inline float __shfl_sync(unsigned, float value, int lane) { return exchange(value)[lane]; }
inline float __shfl_xor_sync(unsigned, float value, int mask) { return exchange(value)[threadIdx.x ^ mask]; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }

inline unsigned __ballot_sync(unsigned, bool vote) {
  const float* votes = exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

template <uint16_t Narrow(float), float Widen(uint16_t)>
struct Sixteen {
  explicit Sixteen(float x) : bits(Narrow(x)) {}
  explicit operator float() const { return Widen(bits); }
  uint16_t bits;
};
using __half = Sixteen<to_float16, from_float16>;
using __nv_bfloat16 = Sixteen<to_bfloat16, from_bfloat16>;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), unsigned blocks, unsigned threads, void** arguments, int,
                             cudaStream_t) {
  if (threads != blockDim.x) return cudaErrorInvalidConfiguration;
  std::vector<std::jthread> lanes;
  for (unsigned lane = 0; lane < threads; ++lane)
    lanes.emplace_back([=] {
      threadIdx.x = lane;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) kernel(*static_cast<Argument*>(arguments[0]));
    });
  return cudaSuccess;
}
