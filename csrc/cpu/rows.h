// Moving rows between the caller's tensors and float32 scratch. Nothing else knows about dtypes.
#pragma once

#include "../abi.h"
#include "simd.h"

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// These conversions are free of branches, so that the compiler vectorises the loops around them.
inline uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  return no ^ ((yes ^ no) & -uint32_t(condition));
}

inline float from_bfloat16(uint16_t h) { return bit_cast<float>(uint32_t(h) << 16); }

inline uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return select((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

inline float from_float16(uint16_t h) {
  const uint32_t size = h & 0x7FFF;
  const uint32_t normal = (size << 13) + select(size >= 0x7C00, 224u << 23, 112u << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
  return bit_cast<float>(select(size < 0x400, subnormal, normal) | uint32_t(h & 0x8000) << 16);
}

inline uint16_t to_float16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7FFFFFFF;
  const uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  // Adding one half rounds to a multiple of 2^-24, which is a subnormal's step.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3F000000;
  const uint32_t finite = select(size < 113u << 23, subnormal, normal);
  const uint32_t special = select(size > 0x7F800000, 0x7E00, 0x7C00);
  return select(size >= 143u << 23, special, finite) | (bits >> 16 & 0x8000);
}

class RowFormat {
 public:
  RowFormat(Dtype dtype, int dim)
      : dim(dim), width(round_up(dim, kLanes)), stride(stride_for(dim)), dtype_(dtype) {}

  // Offsets count elements of the caller's tensor.
  void load(float* __restrict to, const void* tensor, int64_t offset) const {
    const uint16_t* half = static_cast<const uint16_t*>(tensor) + offset;
    vec(to + width - kLanes) = Vec{};
    if (dtype_ == kFloat32) copy_bytes(to, static_cast<const float*>(tensor) + offset, dim * sizeof(float));
    if (dtype_ == kFloat16)
      for (int c = 0; c < dim; ++c) to[c] = from_float16(half[c]);
    if (dtype_ == kBfloat16)
      for (int c = 0; c < dim; ++c) to[c] = from_bfloat16(half[c]);
  }

  void store(void* tensor, int64_t offset, const float* __restrict from) const {
    uint16_t* half = static_cast<uint16_t*>(tensor) + offset;
    if (dtype_ == kFloat32) copy_bytes(static_cast<float*>(tensor) + offset, from, dim * sizeof(float));
    if (dtype_ == kFloat16)
      for (int c = 0; c < dim; ++c) half[c] = to_float16(from[c]);
    if (dtype_ == kBfloat16)
      for (int c = 0; c < dim; ++c) half[c] = to_bfloat16(from[c]);
  }

  // As if stored and loaded again.
  void round(float* row) const {
    if (dtype_ == kFloat16)
      for (int c = 0; c < width; ++c) row[c] = from_float16(to_float16(row[c]));
    if (dtype_ == kBfloat16)
      for (int c = 0; c < width; ++c) row[c] = from_bfloat16(to_bfloat16(row[c]));
  }

  void copy(void* to, const void* from, int64_t offset, int64_t rows) const {
    const int64_t at = offset * bytes();
    copy_bytes(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, rows * dim * bytes());
  }

  void zero(void* tensor, int64_t offset) const {
    std::memset(static_cast<char*>(tensor) + offset * bytes(), 0, dim * bytes());
  }

  const int dim, width;
  const int64_t stride;

 private:
  int64_t bytes() const { return dtype_ == kFloat32 ? 4 : 2; }

  const Dtype dtype_;
};
