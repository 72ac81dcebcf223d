// Strided 4-D arrays, and the integer helpers that everything else uses.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

namespace convolt {

using Index = std::ptrdiff_t;
using Shape = std::array<Index, 4>;

// Images are (N, C, H, W). Filters are (K, C, kh, kw), with K in the place of N.
enum Dim { kN, kC, kH, kW };

constexpr Index kCacheLine = 64;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index first, count;
  Index end() const { return first + count; }
  Range times(Index factor) const { return {first * factor, count * factor}; }
  bool operator==(const Range&) const = default;
};

// Piece `i` of `total` items cut into pieces of `size`.
inline Range piece(Index total, Index size, Index i) { return {i * size, std::min(size, total - i * size)}; }

// Calls `body(range)` for the pieces of `range`, `size` at a time.
template <class Body>
inline void for_each_piece(Range range, Index size, Body body) {
  for (Index first = range.first; first < range.end(); first += size)
    body(Range{first, std::min(size, range.end() - first)});
}

// Share `i` of `total` items dealt evenly into `shares`, in whole units.
inline Range share(Index total, Index shares, Index i, Index unit = 1) {
  if (shares == 1) return {0, total};
  const Index units = ceil_div(total, unit), first = units * i / shares * unit;
  return {first, std::min(total, units * (i + 1) / shares * unit) - first};
}

// Those `i` below `count` for which `start + i * step` lies in [0, size).
inline Range inside(Index start, Index step, Index count, Index size) {
  const auto below = [&](Index limit) {
    const Index distance = std::max<Index>(limit - start, 0);
    return std::min(count, step == 1 ? distance : ceil_div(distance, step));
  };
  const Index first = below(0);
  return {first, below(size) - first};
}

template <class T>
struct View {
  T* data;
  Shape size, stride;  // strides count elements

  T* at(Index n, Index c, Index h = 0, Index w = 0) const {
    return data + n * stride[kN] + c * stride[kC] + h * stride[kH] + w * stride[kW];
  }

  View slice(Dim dim, Range range, Index step = 1) const {
    View part = *this;
    part.data += range.first * stride[dim];
    part.size[dim] = range.count;
    part.stride[dim] *= step;
    return part;
  }

  View swapped(Dim a, Dim b) const {
    View other = *this;
    std::swap(other.size[a], other.size[b]);
    std::swap(other.stride[a], other.stride[b]);
    return other;
  }

  Index count() const { return size[kN] * size[kC] * size[kH] * size[kW]; }
  bool channels_adjacent() const { return stride[kC] == 1 || size[kC] == 1; }
  bool rows_unbroken() const { return stride[kH] == size[kW] * stride[kW]; }
  operator View<const T>() const { return {data, size, stride}; }
};

// A channels-last array with `pitch` elements from one pixel to the next.
template <class T>
View<T> pixel_major(T* data, Shape size, Index pitch) {
  return {data, size, {size[kH] * size[kW] * pitch, 1, size[kW] * pitch, pitch}};
}

template <class T>
View<T> c_ordered(T* data, Shape size) {
  return {data, size, {size[kC] * size[kH] * size[kW], size[kH] * size[kW], size[kW], 1}};
}

// An array of this size that has one value a channel, or zeros if there are no values.
template <class T>
View<const T> by_channel(const T* values, Shape size) {
  static constexpr T kZero = 0;
  return {values ? values : &kZero, size, {0, values != nullptr, 0, 0}};
}

// Filters stored as [kh][kw][C][pitch], the order in which the micro-kernel reads them, with `gap` after a
// tap.
template <class T>
View<T> tap_major(T* data, Shape size, Index pitch, Index gap = 0) {
  const Index tap = size[kC] * pitch + gap;
  return {data, size, {1, pitch, size[kW] * tap, tap}};
}

}  // namespace convolt
