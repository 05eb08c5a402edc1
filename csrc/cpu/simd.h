// Vectors as wide as the instruction set that this build targets, and arithmetic on padded rows.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#elif defined(AMGN_PORTABLE_LANES)  // Lets any processor test AVX-512's padding and tiles.
constexpr int kLanes = AMGN_PORTABLE_LANES;
#else
constexpr int kLanes = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes), may_alias));

// Scratch rows are aligned and padded with zeros, so no loop over them has a tail.
inline Vec& vec(float* at) { return *reinterpret_cast<Vec*>(at); }
inline const Vec& vec(const float* at) { return *reinterpret_cast<const Vec*>(at); }
inline Vec splat(float x) { return x - Vec{}; }

constexpr int64_t round_up(int64_t n, int64_t to) { return (n + to - 1) / to * to; }

// The floats between scratch rows. A stride that is a large power of two would crowd a few cache sets.
constexpr int64_t stride_for(int64_t width) { return round_up(width, 16) + (round_up(width, 16) % 128 ? 0 : 16); }

inline float sum(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// exp(x) for x <= 0, to about one unit in the last place. NaN stays NaN.
inline Vec exp_nonpositive(Vec x) {
  const float kRound = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Vec shifted = x * 1.44269504f + kRound;
  const Vec n = shifted - kRound;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : series * power;
}

inline float dot(const float* a, const float* b, int width) {
  Vec even{}, odd{};
  int c = 0;
  for (; c + kLanes < width; c += 2 * kLanes) {
    even += vec(a + c) * vec(b + c);
    odd += vec(a + c + kLanes) * vec(b + c + kLanes);
  }
  if (c < width) even += vec(a + c) * vec(b + c);
  return sum(even + odd);
}

inline void add_scaled(float* to, float scale, const float* from, int width) {
  for (int c = 0; c < width; c += kLanes) vec(to + c) += scale * vec(from + c);
}

// On some processors the C library's copy is several times slower between tensors of like alignment.
inline void copy_bytes(void* target, const void* source, int64_t bytes) {
  typedef float Loose __attribute__((vector_size(4 * kLanes), may_alias, aligned(1)));
  constexpr int64_t kStep = sizeof(Loose);
  if (bytes < kStep) return void(std::memcpy(target, source, bytes));
  const auto move = [&](int64_t at) {
    *reinterpret_cast<Loose*>(static_cast<char*>(target) + at) =
        *reinterpret_cast<const Loose*>(static_cast<const char*>(source) + at);
  };
#pragma GCC unroll 4
  for (int64_t at = 0; at < bytes - kStep; at += kStep) {
    move(at);
    asm volatile("");  // Or the compiler turns this loop back into that call.
  }
  move(bytes - kStep);
}

inline void clear(float* row, int64_t count) { std::memset(row, 0, count * sizeof(float)); }
