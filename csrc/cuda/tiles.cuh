// Small rectangles of an image, each of which one thread keeps in its registers.
#pragma once

#include "core/problem.h"
#include "cuda/indexing.cuh"

namespace convolt::cuda {

// Calls `body(i, j)` in unrolled loops, so that a rectangle stays in registers.
template <int kRows, int kColumns = kRows, class Body>
__device__ __forceinline__ void for_each_cell(Body body) {
#pragma unroll
  for (int i = 0; i < kRows; i++) {
#pragma unroll
    for (int j = 0; j < kColumns; j++) body(i, j);
  }
}

// From one cell of a rectangle to the next, in rows and columns of the image.
struct Spacing {
  int rows, columns;
};

// Calls `body(i, j, cell)` for those cells of the rectangle at `corner` that `image` has.
template <int kRows, int kColumns = kRows, class T, class Body>
__device__ __forceinline__ void for_each_inside(const View<T>& image, const Position& corner, Spacing spacing,
                                                Body body) {
  const Index down = spacing.rows * image.stride[kH], across = spacing.columns * image.stride[kW];
  T* row = at(image, corner.n, corner.c, corner.h, corner.w);
#pragma unroll
  for (int i = 0; i < kRows; i++, row += down) {
    const unsigned width = within(corner.h + unsigned(i) * spacing.rows, image.size[kH]) ? image.size[kW] : 0;
    T* cell = row;
#pragma unroll
    for (int j = 0; j < kColumns; j++, cell += across) {
      if (within(corner.w + unsigned(j) * spacing.columns, width)) body(i, j, cell);
    }
  }
}

// With zeros around the image.
template <int kRows, int kColumns>
__device__ __forceinline__ void load(const View<const float>& image, const Position& corner, Spacing spacing,
                                     float (&cells)[kRows][kColumns]) {
  for_each_cell<kRows, kColumns>([&](int i, int j) { cells[i][j] = 0; });
  for_each_inside<kRows, kColumns>(image, corner, spacing,
                                   [&](int i, int j, const float* cell) { cells[i][j] = __ldg(cell); });
}

// Whether each row of four cells of a tile is an aligned vector.
inline bool rows_are_vectors(const View<float>& image, Spacing spacing) {
  const Shape& stride = image.stride;
  return spacing.columns == 1 && stride[kW] == 1 &&
         vector_aligned(image.data, image.size[kW] | stride[kN] | stride[kC] | stride[kH]);
}

// `vectors` is what rows_are_vectors says.
template <int kRows, int kColumns>
__device__ __forceinline__ void store(const float (&cells)[kRows][kColumns], const View<float>& image,
                                      const Position& corner, Spacing spacing, bool vectors) {
  if (kColumns == 4 && vectors) {
    for_each_inside<kRows, 1>(image, corner, spacing,
                              [&](int i, int, float* cell) { store_four(cells[i], cell); });
  } else {
    for_each_inside<kRows, kColumns>(image, corner, spacing,
                                     [&](int i, int j, float* cell) { *cell = cells[i][j]; });
  }
}

// Cuts an axis into tiles of `size` outputs, `spacing` apart. Neighbouring tiles then interleave.
struct TileAxis {
  Divisor phases, tiles;
  int span;

  TileAxis(Index outputs, int size, int spacing)
      : phases(std::min<Index>(spacing, outputs)),
        tiles(phases.value() * ceil_div(outputs, Index(size) * spacing)),
        span(std::min(Index(size) * spacing, outputs)) {}

  __device__ int first_output(Index tile) const {
    if (phases.value() == 1) return int(tile) * span;
    const int phase = phases.split(tile);
    return int(tile) * span + phase;
  }
};

struct Tiling {
  TileAxis rows, columns;
  Spacing spacing;
  Index count;

  Tiling(const ConvShape& shape, int height, int width, Spacing spacing)
      : rows(shape.rows.outputs, height, spacing.rows),
        columns(shape.columns.outputs, width, spacing.columns),
        spacing(spacing),
        count(shape.images * rows.tiles.value() * columns.tiles.value()) {}

  // The first output of a tile.
  __device__ Position corner(Index tile, Index channel) const {
    const int w = columns.first_output(columns.tiles.split(tile)),
              h = rows.first_output(rows.tiles.split(tile));
    return {tile, channel, h, w};
  }
};

inline Spacing dilations(const ConvShape& shape) {
  return {int(shape.rows.dilation), int(shape.columns.dilation)};
}

}  // namespace convolt::cuda
