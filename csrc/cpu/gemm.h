// A small float32 matrix product on padded scratch, which keeps a tile of the result in registers.
#pragma once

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
    const int filled = columns_in(panel), whole = filled / 4 * 4, deep = depth_ / 4 * 4;
    matrix += panel * kPanel * stride;
    for (int k = 0; k < deep; k += 4)
      for (int j = 0; j < whole; j += 4) transpose4(to + k * kPanel + j, matrix + j * stride + k, stride);
    for (int j = 0; j < filled; ++j)
      for (int k = j < whole ? deep : 0; k < depth_; ++k) to[k * kPanel + j] = matrix[j * stride + k];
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

  static void transpose4(float* to, const float* from, int64_t stride) {
    typedef float Quad __attribute__((vector_size(16)));
    Quad q[4];
    for (int j = 0; j < 4; ++j) std::memcpy(&q[j], from + j * stride, sizeof(Quad));
    const Quad low[2] = {{q[0][0], q[1][0], q[0][1], q[1][1]}, {q[2][0], q[3][0], q[2][1], q[3][1]}};
    const Quad high[2] = {{q[0][2], q[1][2], q[0][3], q[1][3]}, {q[2][2], q[3][2], q[2][3], q[3][3]}};
    for (const Quad* pair : {low, high})
      for (int k : {0, 2}) {
        const Quad row = {pair[0][k], pair[0][k + 1], pair[1][k], pair[1][k + 1]};
        std::memcpy(to, &row, sizeof row);
        to += kPanel;
      }
  }

  const int columns_, depth_;
  Buffer<float> data_;
};
