// From a thread's number to its place in an array, without division.
#pragma once

#include <cuda_runtime.h>

#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/view.h"

namespace convolt::cuda {

// Divides numbers below 2^63 by one multiplication, after Granlund and Montgomery.
class Divisor {
 public:
  Divisor(Index value = 1)
      : value_(std::max<Index>(value, 1)), shift_(std::bit_width(std::uint64_t(value_ - 1))) {
    using Wide = unsigned __int128;
    magic_ = std::uint64_t((((Wide(1) << shift_) - value_) << 64) / value_) + 1;
  }

  __host__ __device__ Index value() const { return value_; }
  __device__ Index divide(Index number) const { return (__umul64hi(number, magic_) + number) >> shift_; }

  // Returns the remainder, and leaves the quotient in `number`.
  __device__ Index split(Index& number) const {
    const Index quotient = divide(number), remainder = number - quotient * value_;
    number = quotient;
    return remainder;
  }

 private:
  Index value_;
  int shift_;
  std::uint64_t magic_;
};

template <class T>
__device__ T* at(const View<T>& array, Index n, Index c, Index h = 0, Index w = 0) {
  return array.data +
         (n * array.stride[kN] + c * array.stride[kC] + h * array.stride[kH] + w * array.stride[kW]);
}

// Whether `i` lies in [0, size). Rows and columns fit 32 bits: see kLongestSide.
__device__ inline bool within(unsigned i, unsigned size) { return i < size; }

template <class T>
bool channels_last(const View<T>& array) {
  const Dim pixel = array.size[kW] > 1 ? kW : kH;
  return array.size[kC] > 1 &&
         (array.size[pixel] == 1 || std::abs(array.stride[kC]) < std::abs(array.stride[pixel]));
}

inline bool vector_aligned(const float* data, Index stride = 0) {
  return reinterpret_cast<std::uintptr_t>(data) % sizeof(float4) == 0 && stride % 4 == 0;
}

__device__ inline void unpack(const float4 vector, float* to) {
  to[0] = vector.x, to[1] = vector.y, to[2] = vector.z, to[3] = vector.w;
}

// Neighbouring floats. Their alignment decides only how they are loaded, so it cannot change a sum's bits.
template <int kCount>
__device__ void fetch(const float* from, bool aligned, float (&to)[kCount]) {
  if constexpr (kCount == 4) {
    if (aligned) return unpack(__ldg(reinterpret_cast<const float4*>(from)), to);
  }
#pragma unroll
  for (int n = 0; n < kCount; n++) to[n] = __ldg(from + n);
}

__device__ inline void load_four(const float* from, float* to) {
  unpack(*reinterpret_cast<const float4*>(from), to);
}
__device__ inline void store_four(const float* from, float* to) {
  *reinterpret_cast<float4*>(to) = {from[0], from[1], from[2], from[3]};
}

struct Position {
  Index n, c;
  int h, w;
};

// The positions of an array in the order of its memory, so that neighbouring threads touch neighbouring
// cells.
class Walk {
 public:
  Walk(const Shape& size, bool channels_last)
      : count(size[kN] * size[kC] * size[kH] * size[kW]),
        channels_(size[kC]),
        rows_(size[kH]),
        columns_(size[kW]),
        channels_last_(channels_last) {}

  template <class T>
  explicit Walk(const View<T>& array) : Walk(array.size, channels_last(array)) {}

  __device__ Position operator[](Index i) const {
    Index c = channels_last_ ? channels_.split(i) : 0;
    const int w = columns_.split(i), h = rows_.split(i);
    if (!channels_last_) c = channels_.split(i);
    return {i, c, h, w};
  }

  Index count;

 private:
  Divisor channels_, rows_, columns_;
  bool channels_last_;
};

// A step through memory, and the same step in an image's rows and columns. Those wrap around below zero, so
// that one comparison finds the padding on both sides.
struct alignas(16) Cell {
  Index offset;
  unsigned row, column;
};

struct Digit {
  Index count, offset, row = 0, column = 0;
};

// One dimension of a matrix that stands for several of an array: (column, row, image) for pixels, say.
class Dimension {
 public:
  // `digits` go from the fastest to the slowest. Those that continue each other are merged.
  Dimension(const std::vector<Digit>& digits, Cell origin = {}) : origin_(origin) {
    for (const Digit& digit : digits) {
      count *= digit.count;
      if (digit.count == 1) continue;
      const Cell step{digit.offset, unsigned(digit.row), unsigned(digit.column)};
      const int last = digits_ - 1;
      if (digits_ && plain(step) && plain(steps_[last]) &&
          step.offset == steps_[last].offset * sizes_[last].value()) {
        sizes_[last] = sizes_[last].value() * digit.count;
      } else {
        sizes_[digits_] = digit.count;
        steps_[digits_++] = step;
      }
    }
  }

  Dimension(Index count, Index stride) : Dimension({Digit{count, stride}}) {}

  __device__ Cell operator[](Index i) const {
    Cell cell = origin_;
#pragma unroll
    for (int d = 0; d < kMostDigits; d++) {
      if (d == digits_) break;
      const Index digit = d + 1 < digits_ ? sizes_[d].split(i) : i;
      cell.offset += digit * steps_[d].offset;
      cell.row += unsigned(digit) * steps_[d].row;
      cell.column += unsigned(digit) * steps_[d].column;
    }
    return cell;
  }

  // Whether neighbours lie closer together in memory than those of `other`.
  bool denser_than(const Dimension& other) const { return spacing() < other.spacing(); }

  // Whether all offsets from digit `first` on are multiples of four.
  bool aligned(int first = 0) const {
    Index bits = origin_.offset;
    for (int d = first; d < digits_; d++) bits |= steps_[d].offset;
    return bits % 4 == 0;
  }

  // Whether the cells come in aligned fours, each wholly inside or wholly outside the image.
  bool in_fours() const {
    return steps_[0].offset == 1 && plain(steps_[0]) && sizes_[0].value() % 4 == 0 && aligned(1);
  }

  Index count = 1;

 private:
  static constexpr int kMostDigits = 4;

  static bool plain(const Cell& step) { return !step.row && !step.column; }
  Index spacing() const { return digits_ ? std::abs(steps_[0].offset) : std::numeric_limits<Index>::max(); }

  int digits_ = 0;
  Cell origin_, steps_[kMostDigits] = {};
  Divisor sizes_[kMostDigits];
};

// Whether a matrix consists of aligned vectors along `inner`.
inline bool in_fours(const float* data, const Dimension& inner, const Dimension& outer,
                     Index batch_stride = 0) {
  return vector_aligned(data, batch_stride) && inner.in_fours() && outer.aligned();
}

// These axes of `array`, the fastest first.
template <class T>
Dimension axes(const View<T>& array, std::initializer_list<Dim> dims) {
  std::vector<Digit> digits;
  for (Dim dim : dims) digits.push_back({array.size[dim], array.stride[dim]});
  return digits;
}

template <class T>
Dimension pixels(const View<T>& array) {
  return axes(array, {kW, kH, kN});
}

}  // namespace convolt::cuda
