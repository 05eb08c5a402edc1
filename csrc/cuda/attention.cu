// relation_attention for GPUs without Triton. group_update runs on it too, with cuBLAS for the projection.
#ifndef AMGN_HOST_SHIM
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#include "warp.cuh"

namespace {

#ifndef AMGN_WARPS_A_BLOCK
#define AMGN_WARPS_A_BLOCK 4
#endif
constexpr int kColumnsALane = 10;  // So that the paper's 300 features take one walk over the links.

template <class T>
__device__ T* row_of(const Rows& rows, const Endpoint& at, int relation, int node) {
  return static_cast<T*>(rows.data) + rows.offset(at.graph, at.head, relation, node);
}

__global__ void softmax_statistics(const Attention a) {
  const Endpoint at(a, a.by_sender);
  if (!at.exists()) return;
  float largest = -INFINITY, total = 0;
  for (int r = 0; r < a.problem.relations; ++r)
    at.split_links(r, [&](int other) { largest = fmaxf(largest, at.score(r, other)); });
  largest = warp_max(largest);
  for (int r = 0; r < a.problem.relations; ++r)
    at.split_links(r, [&](int other) { total += expf(at.score(r, other) - largest); });
  total = warp_sum(total);
  if (lane() == 0) {
    at.statistic(Endpoint::kLargest, at.self) = largest;
    at.statistic(Endpoint::kTotal, at.self) = total;
  }
}

// Going forward, a receiver sums its senders' values. Going backward, a sender sums its receivers' gradients.
template <class T, bool Backward>
__global__ void weighted_sum(const Attention a) {
  const Endpoint at(a, Backward);
  if (!at.exists()) return;
  const Dropout keep(a, at.plane);
  const int dim = a.problem.dim, sums_a_node = Backward ? a.value_planes : 1;
  const int relations_a_sum = a.problem.relations / sums_a_node;
  for (int plane = 0; plane < sums_a_node; ++plane)
    for (int first = 0; first < dim; first += kWarp * kColumnsALane) {
      float sums[kColumnsALane] = {};
      for (int r = plane * relations_a_sum; r < (plane + 1) * relations_a_sum; ++r)
        at.walk_links(r, [&](int other, float alpha) {
          const float weight = alpha * keep(r, at.receiver(other), at.sender(other));
          const T* from = row_of<T>(Backward ? a.out : a.values, at, r, other);
          for (int k = 0, c = first + lane(); k < kColumnsALane; ++k, c += kWarp)
            if (c < dim) sums[k] += weight * float(from[c]);
        });
      T* to = row_of<T>(Backward ? a.grad_values : a.out, at, plane, at.self);
      for (int k = 0, c = first + lane(); k < kColumnsALane; ++k, c += kWarp)
        if (c < dim) to[c] = T(sums[k]);
    }
}

// Runs first at the end that owns each softmax, which also finds that softmax's mean gradient.
template <class T, bool Owner>
__global__ void score_gradients(const Attention a) {
  const bool sends = Owner == bool(a.by_sender);
  const Endpoint at(a, sends);
  if (!at.exists()) return;
  const Dropout keep(a, at.plane);
  float mean = 0, grad = 0, sloped = 0;  // Lane r holds relation r's `grad` and `sloped`.
  for (int r = 0; r < a.problem.relations; ++r)
    at.walk_links(r, [&](int other, float alpha) {
      const T* upstream = row_of<T>(a.out, at, r, at.receiver(other));
      const T* value = row_of<T>(a.values, at, r, at.sender(other));
      float product = 0;
      for (int c = lane(); c < a.problem.dim; c += kWarp) product += float(upstream[c]) * float(value[c]);
      product = warp_sum(product) * keep(r, at.receiver(other), at.sender(other));
      mean += alpha * product;
      if (lane() != r) return;
      const float weight = alpha * at.slope(r, other);
      grad += weight * (Owner ? product : product - at.statistic(Endpoint::kMeanGrad, other));
      sloped += weight;
    });
  if (Owner && lane() == 0) at.statistic(Endpoint::kMeanGrad, at.self) = mean;
  float* out = sends ? a.grad_sender_score : a.grad_receiver_score;
  if (lane() < a.problem.relations) out[at.score_index(lane(), at.self)] = Owner ? grad - mean * sloped : grad;
}

using Kernel = void (*)(Attention);

// Each launch is checked; the first failure ends the sequence.
template <int Count>
cudaError_t launch(const Kernel (&kernels)[Count], Attention a, cudaStream_t stream) {
  const int64_t warps = int64_t(a.problem.graphs) * a.heads * a.problem.nodes;
  const int64_t blocks = (warps + AMGN_WARPS_A_BLOCK - 1) / AMGN_WARPS_A_BLOCK;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&a};
  for (Kernel kernel : kernels)
    if (cudaError_t error = cudaLaunchKernel(kernel, blocks, AMGN_WARPS_A_BLOCK * kWarp, arguments, 0, stream))
      return error;
  return cudaSuccess;
}

template <class T>
cudaError_t run_as(const Attention& a, bool backward, cudaStream_t stream) {
  if (!backward) return launch({softmax_statistics, weighted_sum<T, false>}, a, stream);
  return launch({softmax_statistics, weighted_sum<T, true>, score_gradients<T, true>, score_gradients<T, false>}, a,
                stream);
}

cudaError_t run(const Attention& a, bool backward, cudaStream_t stream) {
  if (a.problem.dtype == kFloat16) return run_as<__half>(a, backward, stream);
  if (a.problem.dtype == kBfloat16) return run_as<__nv_bfloat16>(a, backward, stream);
  return run_as<float>(a, backward, stream);
}

}  // namespace

// These return a cudaError_t. They run on the calling thread's current device.
AMGN_EXPORT int amgn_attention_forward(const Attention* a, cudaStream_t stream) { return run(*a, false, stream); }
AMGN_EXPORT int amgn_attention_backward(const Attention* a, cudaStream_t stream) { return run(*a, true, stream); }

// Whether the driver can load these kernels on the current device.
AMGN_EXPORT int amgn_probe() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, softmax_statistics);
}

AMGN_EXPORT const char* amgn_error_text(int error) { return cudaGetErrorString(cudaError_t(error)); }
