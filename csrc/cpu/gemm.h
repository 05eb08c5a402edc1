// A small float32 matrix product on padded scratch, which keeps a tile of the result in registers.
#pragma once

#include <utility>

#include "runtime.h"
#include "simd.h"

constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr int kPanel = 2 * kLanes;  // A tile's columns.

struct Left {  // Element (i, k) is data[i * row + k * depth].
  const float* data;
  int64_t row, depth;
};

struct Right {  // Row k of panel p starts at data[p * panel + k * depth].
  const float* data;
  int64_t panel, depth;
};

template <int Rows, int Vectors>
inline void multiply_tile(int rows, int depth, Left a, Right b, float* c, int64_t stride, bool add) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<Rows - 1, Vectors>(rows, depth, a, b, c, stride, add);
  Vec sums[Rows][Vectors] = {};
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k, a.data += a.depth, b.data += b.depth) {
#pragma GCC unroll 12
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 2
      for (int v = 0; v < Vectors; ++v) sums[i][v] += a.data[i * a.row] * vec(b.data + v * kLanes);
  }
#pragma GCC unroll 12
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      Vec& out = vec(c + i * stride + v * kLanes);
      out = add ? out + sums[i][v] : sums[i][v];
    }
}

// c (rows, width) = a (rows, depth) b (depth, width), or with `add`, c += a b.
__attribute__((noinline)) inline void multiply(int rows, int width, int depth, Left a, Right b, float* c,
                                               int64_t stride, bool add = false) {
  // Tiles of even height: a last one of a row or two could not hide the latency of its additions.
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  if (!tiles) return;
  const int height = rows / tiles, taller = rows % tiles;
  for (int column = 0; column < width; column += kPanel, b.data += b.panel) {
    for (int tile = 0, first = 0; tile < tiles; ++tile) {
      const int count = height + (tile < taller);
      const Left part{a.data + first * a.row, a.row, a.depth};
      float* out = c + first * stride + column;
      if (width - column > kLanes)
        multiply_tile<kTileRows, 2>(count, depth, part, b, out, stride, add);
      else
        multiply_tile<kTileRows, 1>(count, depth, part, b, out, stride, add);
      first += count;
    }
  }
}

// The same, as up to `parts` tasks for threads that have no graph of their own. The bits do not change.
inline void multiply_in_parts(int parts, int rows, int width, int depth, Left a, Right b, float* c, int64_t stride) {
  constexpr int64_t kTaskProducts = 1 << 20;  // Less than this is done before another thread would start.
  const int panels = (width + kPanel - 1) / kPanel;
  parts = std::min<int64_t>({parts, panels, int64_t(rows) * width * depth / kTaskProducts});
  if (parts < 2) return multiply(rows, width, depth, a, b, c, stride);
#pragma omp taskloop num_tasks(parts)
  for (int part = 0; part < parts; ++part) {
    const int first = share(panels, part, parts), left = first * kPanel;
    const int right = std::min<int>(width, share(panels, part + 1, parts) * kPanel);
    multiply(rows, right - left, depth, a, {b.data + first * b.panel, b.panel, b.depth}, c + left, stride);
  }
}

// A right-hand matrix copied into contiguous panels, padded with zeros.
class Panels {
 public:
  Panels(int columns, int depth)
      : count((columns + kPanel - 1) / kPanel), columns_(columns), depth_(depth), data_(count * size()) {}

  // From a (depth, columns) matrix.
  void pack(int panel, const float* matrix, int64_t stride) {
    float* to = start(panel);
    const int filled = columns_in(panel);
    matrix += panel * kPanel;
    for (int k = 0; k < depth_; ++k, to += kPanel, matrix += stride)
      if (filled == kPanel)
        std::memcpy(to, matrix, kPanel * sizeof(float));
      else
        std::memcpy(to, matrix, filled * sizeof(float));
  }

  // From a (columns, depth) matrix.
  void pack_transposed(int panel, const float* matrix, int64_t stride) {
    float* to = start(panel);
    const int filled = columns_in(panel), deep = depth_ / kLanes * kLanes;
    matrix += panel * kPanel * stride;
    for (int j = 0; j < filled; j += kLanes)
      for (int k = 0; k < deep; k += kLanes)
        transpose(to + k * kPanel + j, matrix + j * stride + k, stride, filled - j);
    for (int j = 0; j < filled; ++j)
      for (int k = deep; k < depth_; ++k) to[k * kPanel + j] = matrix[j * stride + k];
  }

  operator Right() const { return {data_, size(), kPanel}; }

  const int count;

 private:
  int64_t size() const { return int64_t(depth_) * kPanel; }
  int columns_in(int panel) const { return std::min(kPanel, columns_ - panel * kPanel); }

  float* start(int panel) {
    float* to = data_ + panel * size();
    if (columns_in(panel) < kPanel) clear(to, size());
    return to;
  }

  // Lanes of two vectors in turn, starting from lane `First` of each.
  template <int First, int... Lane>
  static Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, IntVec{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
  }

  // A square of kLanes: interleaving its halves log2(kLanes) times transposes it.
  static void transpose(float* to, const float* from, int64_t stride, int filled) {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    Vec rows[kLanes] = {}, mixed[kLanes];
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j)
      if (j < filled) std::memcpy(&rows[j], from + j * stride, sizeof(Vec));
#pragma GCC unroll 4
    for (int step = 1; step < kLanes; step *= 2) {
#pragma GCC unroll 8
      for (int j = 0; j < kLanes / 2; ++j) {
        mixed[2 * j] = interleave<0>(rows[j], rows[j + kLanes / 2], lanes);
        mixed[2 * j + 1] = interleave<kLanes / 2>(rows[j], rows[j + kLanes / 2], lanes);
      }
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) rows[j] = mixed[j];
    }
#pragma GCC unroll 16
    for (int k = 0; k < kLanes; ++k) vec(to + k * kPanel) = rows[k];
  }

  const int columns_, depth_;
  Buffer<float> data_;
};
