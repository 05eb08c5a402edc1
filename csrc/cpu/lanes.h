// Vectors over rows that are neither aligned nor padded, such as one head of a caller's tensor.
#pragma once

#include <algorithm>

#include "simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef float Quad __attribute__((vector_size(16)));

template <class T>
inline T load(const float* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
inline void store(float* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

// The first `count` lanes of a vector. The others read as zero, and their memory is never touched.
class Lanes {
 public:
  Lanes() = default;
#ifdef __AVX512F__
  explicit Lanes(int64_t count) : mask_(count >= kLanes ? 0xFFFF : (1 << count) - 1) {}
  Vec load(const float* at) const { return _mm512_maskz_loadu_ps(mask_, at); }
  void store(float* at, Vec value) const { _mm512_mask_storeu_ps(at, mask_, value); }
  // at[index[lane]] in each lane. Every index must be one of these lanes.
  Vec pick(const float* at, IntVec index) const { return _mm512_maskz_permutexvar_ps(-1, (__m512i)index, load(at)); }

 private:
  __mmask16 mask_;
#else
  explicit Lanes(int64_t count) : count_(std::min<int64_t>(count, kLanes)) {}

  Vec load(const float* at) const {
    if (__builtin_expect(count_ == kLanes, 1)) return ::load<Vec>(at);
#ifdef __AVX2__
    return _mm256_maskload_ps(at, (__m256i)(IntVec{0, 1, 2, 3, 4, 5, 6, 7} < count_));
#else
    Vec value{};
    for (int i = 0; i < kLanes; ++i) value[i] = i < count_ ? at[i] : 0.f;
    return value;
#endif
  }

  void store(float* at, Vec value) const {
    if (__builtin_expect(count_ == kLanes, 1)) return ::store(at, value);
    for (int i = 0; i < kLanes; ++i)  // AVX2's masked store is slower than this on AMD's processors.
      if (i < count_) at[i] = value[i];
  }

  Vec pick(const float* at, IntVec index) const {
#ifdef __AVX2__
    return _mm256_permutevar8x32_ps(load(at), (__m256i)index);
#else
    Vec value;
    for (int i = 0; i < kLanes; ++i) value[i] = at[index[i]];
    return value;
#endif
  }

 private:
  int count_;
#endif
};

// The sums of four vectors, which share their shuffles.
inline Quad sum_each(const Vec (&v)[4]) {
#if defined(__AVX512F__)
  // The zero-masking forms, with every lane on, avoid a false "uninitialized" warning in GCC 12's headers.
  const auto pair = [](Vec a, Vec b) { return _mm512_maskz_unpacklo_ps(-1, a, b) + _mm512_maskz_unpackhi_ps(-1, a, b); };
  const Vec low = pair(v[0], v[1]), high = pair(v[2], v[3]);
  const Vec all = _mm512_maskz_shuffle_ps(-1, low, high, 0x44) + _mm512_maskz_shuffle_ps(-1, low, high, 0xEE);
  const __m256 half = _mm512_maskz_extractf32x8_ps(-1, all, 0) + _mm512_maskz_extractf32x8_ps(-1, all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif defined(__AVX2__)
  const __m256 all = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#else
  return Quad{sum(v[0]), sum(v[1]), sum(v[2]), sum(v[3])};
#endif
}

// Calls body(T{}), where T holds as many heads' scalars as can be handled at once.
template <class Body>
inline void with_head_pack(int64_t heads, Body body) {
  if (heads % 4 == 0)
    body(Quad{});
  else
    body(0.f);
}

template <class T>
constexpr int kFloats = sizeof(T) / sizeof(float);
