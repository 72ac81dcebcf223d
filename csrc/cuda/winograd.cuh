// The tiles and the transforms of Winograd's F(4x4, 3x3).
#pragma once

#include "core/schemes.h"
#include "cuda/tiles.cuh"

namespace convolt::cuda {

constexpr int kOutputs = 4, kTaps = 3, kPoints = kOutputs + kTaps - 1, kPlanes = kPoints * kPoints;

template <int kSide>
using Square = float[kSide][kSide];

// The sum of `factor(k) * element(k)`, for factors known at compile time. A factor of 1 comes first, for
// free.
template <int kCount, class Factor, class Element>
__device__ __forceinline__ float combination(Factor factor, Element element) {
  float sum = -0.f;
  for_each_cell<2, kCount>([&](int late, int k) {
    if (factor(k) != 0 && (factor(k) != 1) == late) sum += factor(k) * element(k);
  });
  return sum;
}

// to = M from M^T, where `line(element, i)` is row i of M times a vector.
template <int kFrom, int kTo, class Line>
__device__ __forceinline__ void transform(const Square<kFrom>& from, Square<kTo>& to, Line line) {
  float half[kTo][kFrom];
  for_each_cell<kFrom, kTo>([&](int j, int i) { half[i][j] = line([&](int k) { return from[k][j]; }, i); });
  for_each_cell<kTo>([&](int i, int j) { to[i][j] = line([&](int k) { return half[i][k]; }, j); });
}

// Of inputs, of outputs' gradients or of a filter. The points p and -p share their even and their odd part.
template <int kFrom>
__device__ __forceinline__ void to_points(const Square<kFrom>& from, Square<kPoints>& to) {
  constexpr Scheme scheme(kOutputs, kTaps);
  constexpr SchemeMatrix matrix = kFrom == kPoints    ? scheme.input
                                  : kFrom == kOutputs ? scheme.output
                                                      : scheme.filter;
  transform(from, to, [&](auto element, int i) {
    const int row = i < kPoints - 2 ? i / 2 * 2 : i;
    const auto part = [&](int parity) {
      return combination<kFrom>([&](int k) { return k % 2 == parity ? float(matrix[row][k]) : 0; }, element);
    };
    return row == i ? part(0) + part(1) : part(0) - part(1);
  });
}

// The scheme's matrices have a row for each point, so the way back takes the transpose.
template <SchemeMatrix Scheme::* kMatrix, int kTo>
__device__ __forceinline__ void from_points(const Square<kPoints>& from, Square<kTo>& to) {
  constexpr SchemeMatrix matrix = Scheme(kOutputs, kTaps).*kMatrix;
  transform(from, to, [&](auto element, int i) {
    return combination<kPoints>([&](int k) { return float(matrix[k][i]); }, element);
  });
}

// Under dilation a tile takes its outputs, and its inputs, that far apart.
inline Tiling winograd_tiling(const ConvShape& shape) {
  return {shape, kOutputs, kOutputs, dilations(shape)};
}

}  // namespace convolt::cuda
