// The way of a block into a task's cache, and of its results out again.
#pragma once

#include "core/plan.h"
#include "core/scratch.h"
#include "cpu/copy.h"
#include "cpu/multiply.h"

namespace convolt::CONVOLT_TARGET {

// Copies what a slab holds of `x` to `to`, pixel by pixel or plane by plane. Padding becomes 0.
void load_pixels(const View<const T>& x, const Slab& slab, Index pitch, T* to);
void load_planes(const View<const T>& x, const Slab& slab, Index plane, T* to);

// The offsets of an array's pixels in C order. Fills `table` unless they are evenly spaced.
Offsets pixel_offsets(const Shape& size, const Shape& stride, Index* table);

// The memory from an array's first element to its last, unless most of that belongs to others.
inline Upcoming in_one_piece(const View<const T>& array) {
  Index span = 1;
  for (const Dim dim : {kN, kC, kH, kW}) span += (array.size[dim] - 1) * std::abs(array.stride[dim]);
  const bool forwards = std::ranges::min(array.stride) >= 0;
  return {array.data, forwards && array.count() && span <= 2 * array.count() ? span : 0};
}

// What a task fetches of a block for some of its channels: those, or their share if the others lie between.
inline Upcoming share_of(const Block& block, const View<const T>& array, Range channels) {
  const Index all = array.size[kC];
  if (!array.channels_adjacent()) return in_one_piece(block.of(array, channels));
  return in_one_piece(block.of(array, {0, all})).part(channels, all);
}

// Whether each pixel of a channels-last array consists of whole cache lines.
inline bool in_whole_lines(const View<const T>& array) {
  return reinterpret_cast<std::uintptr_t>(array.data) % kCacheLine == 0 &&
         (array.size[kC] | array.stride[kN] | array.stride[kH] | array.stride[kW]) % kLine == 0;
}

// An array with adjacent channels: the array itself if they are, else scratch of its size.
class ChannelsLast {
 public:
  explicit ChannelsLast(const Shape& size, const View<T>* array = nullptr)
      : scratch_(array ? 0 : size[kN] * size[kH] * size[kW] * round_up(size[kC], kLanes)),
        view(array ? *array : pixel_major(scratch_.data(), size, round_up(size[kC], kLanes))) {}

 private:
  Scratch<T> scratch_;

 public:
  const View<T> view;
};

// An input with adjacent channels: a copy if it has none, or if `tidy` asks for what it lacks: whole aligned
// vectors, that other channels do not push into a few sets of the cache.
class Input {
 public:
  explicit Input(const View<const T>& array, bool tidy = false)
      : array_{const_cast<T*>(array.data), array.size, array.stride},
        staged_(array.size, array.channels_adjacent() && (!tidy || is_tidy(array)) ? &array_ : nullptr) {
    if (staged()) copy(array, staged_.view);
  }
  View<const T> view() const { return staged_.view; }
  bool staged() const { return staged_.view.data != array_.data; }

 private:
  static bool is_tidy(const View<const T>& array) {
    const Index pitch = array.stride[kW];
    return is_aligned(array.data) && pitch % kLanes == 0 &&
           !(array.size[kC] < pitch && crowds_cache(pitch * sizeof(T)));
  }

  View<T> array_;
  ChannelsLast staged_;
};

// Kernels apply the bias, and the ReLU unless something is added before it.
inline bool early_relu(const Conv<T>& conv) { return conv.epilogue.relu && !conv.epilogue.add; }

// Takes a block's results through the rest of the epilogue into `conv.y`, where they may lie already.
void finish(const Conv<T>& conv, const Block& block, Index first_channel, View<T> results);

// Where a kernel with vectors along the channels writes: `conv.y` itself if it can.
class Results {
 public:
  Results(const Conv<T>& conv, const Block& block, Range channels, bool allow_in_place = true)
      : in_y_(block.of(conv.y, channels)),
        staged_(block.shape(channels.count),
                allow_in_place && !conv.epilogue.pool && in_y_.channels_adjacent() ? &in_y_ : nullptr) {}
  const View<T>& view() const { return staged_.view; }
  bool in_place() const { return staged_.view.data == in_y_.data; }

 private:
  View<T> in_y_;
  ChannelsLast staged_;
};

}  // namespace convolt::CONVOLT_TARGET
