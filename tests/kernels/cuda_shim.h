// Enough of CUDA to run csrc/cuda on host threads. Threads take warps, and each lane of a warp is a fibre.
#pragma once
#define AMGN_HOST_SHIM
#define __global__
#define __device__

#include <setjmp.h>
#include <ucontext.h>

#include <atomic>
#include <cmath>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "../../csrc/cpu/rows.h"

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx, blockDim;

// A lane runs until it needs the others' values, so lanes are as far apart as the hardware may let them be.
class HostWarp {
 public:
  static inline thread_local HostWarp* current;

  explicit HostWarp(std::function<void()> kernel) : kernel_(std::move(kernel)) {
    current = this;
    for (lane_ = 0; lane_ < 32; ++lane_) {
      ucontext_t context;
      getcontext(&context);
      context.uc_stack = {stacks_.get() + lane_ * kStack, 0, kStack};
      makecontext(&context, run_lane, 0);
      if (!_setjmp(scheduler_)) setcontext(&context);
    }
  }

  // False if some lanes left the kernel while others waited for them.
  bool run(unsigned first_thread) {
    do {
      finished_ = 0, turn_ ^= 1;
      for (lane_ = 0; lane_ < 32; ++lane_) {
        threadIdx.x = first_thread + lane_;
        if (!_setjmp(scheduler_)) _longjmp(lanes_[lane_], 1);
      }
    } while (!finished_);
    return finished_ == 32;
  }

  // Each lane posts a value, and reads the others' in its next turn. Two boards let it go on to post again.
  const float* exchange(float value) {
    float* const board = boards_[turn_];
    board[lane_] = value;
    pause();
    return board;
  }

 private:
  static constexpr size_t kStack = 1 << 16;

  void pause() {
    if (!_setjmp(lanes_[lane_])) _longjmp(scheduler_, 1);
  }

  static void run_lane() {
    for (HostWarp& warp = *current;; ++warp.finished_) {
      warp.pause();
      warp.kernel_();
    }
  }

  const std::function<void()> kernel_;
  const std::unique_ptr<char[]> stacks_{new char[32 * kStack]};
  jmp_buf scheduler_, lanes_[32];
  float boards_[2][32];
  volatile int lane_, finished_, turn_ = 0;
};

inline const float* exchange(float value) { return HostWarp::current->exchange(value); }
inline float __shfl_sync(unsigned, float value, int lane) { return exchange(value)[lane]; }
inline float __shfl_xor_sync(unsigned, float value, int mask) { return exchange(value)[threadIdx.x % 32 ^ mask]; }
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
  Sixteen() = default;
  explicit Sixteen(float x) : bits(Narrow(x)) {}
  explicit operator float() const { return Widen(bits); }
  uint16_t bits;
};
using __half = Sixteen<to_float16, from_float16>;
using __nv_bfloat16 = Sixteen<to_bfloat16, from_bfloat16>;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
using cudaStream_t = void*;
struct cudaFuncAttributes {};
inline const char* cudaGetErrorString(cudaError_t) { return "the launch failed"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, void** arguments, int,
                             cudaStream_t) {
  const auto call = [=]<size_t... k>(std::index_sequence<k...>) { kernel(*static_cast<Arguments*>(arguments[k])...); };
  std::atomic<bool> converged = true;
  const auto take_blocks = [&](unsigned first) {
    HostWarp warp([=] { call(std::index_sequence_for<Arguments...>()); });
    blockDim.x = threads;
    for (blockIdx.x = first; blockIdx.x < blocks && converged; blockIdx.x += 2)
      for (unsigned thread = 0; thread < threads && converged; thread += 32)
        if (!warp.run(thread)) converged = false;
  };
  std::thread other(take_blocks, 1);
  take_blocks(0);
  other.join();
  return converged ? cudaSuccess : cudaErrorLaunchFailure;
}
