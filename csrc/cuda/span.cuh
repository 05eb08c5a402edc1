// A stretch of a row, spread over the lanes of a warp in packs that one instruction can move.
#pragma once

#include <cstring>
#include <type_traits>

#include "warp.cuh"

constexpr int kEach = 12;             // A lane's elements.
constexpr int kSpan = kWarp * kEach;  // Enough for the paper's 300 features.

// Every row that it reads or writes must be whole packs of `Size` elements, and start at one.
template <class T, int Size>
class Span {
 public:
  using Element = T;

  // The elements from `first` on, with zeros past the row's end.
  __device__ static Span load(const T* row, int first, int length) {
    Span span{};
#pragma unroll
    for (int p = 0, c = first + lane() * Size; p < kPacks; ++p, c += kWarp * Size)
      if (c < length) span.packs_[p] = *reinterpret_cast<const Pack*>(row + c);
    return span;
  }

  // Rounds value(k) for each of this lane's elements.
  template <class Value>
  __device__ static Span of(Value value) {
    Span span;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      T elements[Size];
#pragma unroll
      for (int k = 0; k < Size; ++k) elements[k] = T(value(p * Size + k));
      memcpy(&span.packs_[p], elements, sizeof(Pack));
    }
    return span;
  }

  __device__ void store(T* row, int first, int length) const {
#pragma unroll
    for (int p = 0, c = first + lane() * Size; p < kPacks; ++p, c += kWarp * Size)
      if (c < length) *reinterpret_cast<Pack*>(row + c) = packs_[p];
  }

  __device__ float operator[](int k) const {
    T elements[Size];
    memcpy(elements, &packs_[k / Size], sizeof(Pack));
    return float(elements[k % Size]);
  }

 private:
  static constexpr int kPacks = kEach / Size;

  // Whole words, or each 16-bit element would take a register of its own.
  using Word = std::conditional_t<Size == 1, T, uint32_t>;
  struct alignas(Size * sizeof(T)) Pack {
    Word words[Size * sizeof(T) / sizeof(Word)];
  };

  Pack packs_[kPacks];
};

// Calls run(Span()) with the widest span that this problem's rows allow.
template <class Run>
cudaError_t with_span(const Problem& problem, Run run) {
  return with_type(problem.dtype, [&](auto element) {
    return problem.dim % 4 ? run(Span<decltype(element), 1>()) : run(Span<decltype(element), 4>());
  });
}

// This lane's share of a sum over a span's elements.
template <class Term>
__device__ float lane_sum(Term term) {
  float sum = 0;
#pragma unroll
  for (int k = 0; k < kEach; ++k) sum += term(k);
  return sum;
}
