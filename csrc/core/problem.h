// What the kernels are asked to compute.
#pragma once

#include <cstdint>
#include <numeric>

#include "core/blocks.h"

namespace convolt {

// Tap t of output i reads input i * stride + t * dilation - pad. `pad` may be negative.
struct Axis {
  Index inputs, outputs, taps, stride, dilation, pad;

  Index source(Index output, Index tap = 0) const { return output * stride + tap * dilation - pad; }

  // All the input cells between the first and the last that these outputs read, padding included.
  Range reach(Range range) const {
    return {source(range.first), (range.count - 1) * stride + (taps - 1) * dilation + 1};
  }

  // The same without the padding.
  Range real_reach(Range range) const {
    const Range all = reach(range), kept = inside(all.first, 1, all.count, inputs);
    return {all.first + kept.first, kept.count};
  }

  // The taps from the first to the last that reads the image, not only padding, for one of these outputs.
  Range live_taps(Range range) const {
    const Index span = (range.count - 1) * stride;
    return inside(source(range.first) + span, dilation, taps, inputs + span);
  }

  // The outputs for which this tap reads the image.
  Range live_outputs(Index tap) const { return inside(source(0, tap), stride, outputs, inputs); }

  // The share of all outputs' taps that read the image.
  double live_share() const {
    if (!pads({0, outputs})) return 1;
    Index live = 0;
    for (Index tap = 0; tap < taps; tap++) live += live_outputs(tap).count;
    return double(live) / double(outputs * taps);
  }

  // Calls `body(outputs, live taps)` for each run of outputs that have the same live taps.
  template <class Body>
  void for_each_band(Range range, Body body) const {
    for (Index first = range.first, end = first; first < range.end(); first = end) {
      const Range live = live_taps({first, 1});
      while (end < range.end() && live_taps({end, 1}) == live) end++;
      body(Range{first, end - first}, live);
    }
  }

  Axis only(Range kept) const {
    return {inputs, outputs, kept.count, stride, kept.count > 1 ? dilation : 1, pad - kept.first * dilation};
  }

  bool operator==(const Axis&) const = default;
  bool is_pointwise() const { return *this == Axis{outputs, outputs, 1, 1, 1, 0}; }
  bool pads(Range range) const { return reach(range).first < 0 || reach(range).end() > inputs; }
};

// The cells that `outputs` neighbouring outputs read, as `count` runs in each of which neighbouring outputs
// read neighbouring cells: one run for each phase of the stride, or for each tap if taps lie far apart.
// Tap t starts at cell t / count * spacing of run t % count.
struct Runs {
  Index count, spacing, length;

  Runs(const Axis& axis, Index outputs, bool run_a_tap = false) {
    const Index common = axis.stride == 1 ? 1 : std::gcd(axis.stride, axis.dilation);
    spacing = axis.dilation / common;
    count = run_a_tap || spacing > outputs ? axis.taps : std::min(axis.stride / common, axis.taps);
    length = outputs + (axis.taps - 1) / count * spacing;
  }
};

// The sizes of a convolution. Channels count within a group.
struct ConvShape {
  Index images, groups, in_channels, out_channels;
  Axis rows, columns;
  bool skips_padding = false;  // whether a kernel may leave out the products with padding

  bool operator==(const ConvShape&) const = default;
  Index taps() const { return rows.taps * columns.taps; }
  Index pixels() const { return images * rows.outputs * columns.outputs; }
  Index weights() const { return groups * out_channels * in_channels * taps(); }
  bool is_one_run() const { return rows.outputs == 1 && rows.is_pointwise() && columns.is_pointwise(); }
  Block outputs() const { return {{0, images}, {0, rows.outputs}, {0, columns.outputs}}; }
  bool pads(const Block& b) const { return rows.pads(b.rows) || columns.pads(b.columns); }
  Block inputs_of(const Block& b) const {
    return {b.images, rows.real_reach(b.rows), columns.real_reach(b.columns)};
  }
  Shape filter_shape() const { return {out_channels, in_channels, rows.taps, columns.taps}; }
};

// One group's filters, and the way to the next group's.
template <class T>
struct Filters {
  View<T> first;
  Index group_stride;

  static Filters of(const View<T>& weight, Index groups) {
    const Index count = weight.size[kN] / groups;
    return {weight.slice(kN, {0, count}), count * weight.stride[kN]};
  }

  View<T> group(Index g) const { return {first.data + g * group_stride, first.size, first.stride}; }

  bool c_ordered(Index groups) const {
    const Shape dense = convolt::c_ordered(first.data, first.size).stride;
    for (const Dim dim : {kN, kC, kH, kW}) {
      if (first.size[dim] > 1 && first.stride[dim] != dense[dim]) return false;
    }
    return groups == 1 || group_stride == first.count();
  }

  // The filter from input channel `c` to output channel `k` of each group, with the groups for K.
  View<T> across_groups(Index groups, Index k, Index c) const {
    return {first.at(k, c),
            {groups, 1, first.size[kH], first.size[kW]},
            {group_stride, 0, first.stride[kH], first.stride[kW]}};
  }
};

// What happens to results while they are in cache, in this order.
template <class T>
struct Epilogue {
  bool pool = false;       // max pooling, 2x2 at stride 2
  const T* add = nullptr;  // laid out like the result
  bool relu = false;
  const T* gate = nullptr;  // laid out like the result, which becomes 0 where this is not above 0

  bool operator==(const Epilogue&) const = default;
};

template <class T>
struct Conv : ConvShape {
  View<const T> x;
  Filters<const T> filters;
  const T* bias;  // or null
  View<T> y;
  Epilogue<T> epilogue;
  bool past_caches = false;  // whether `y` is better written straight to memory

  // The same with only a part of `y`, and the same part of the epilogue's arrays.
  Conv writing(const View<T>& part) const {
    Conv other = *this;
    other.y = part;
    if (epilogue.add) other.epilogue.add += part.data - y.data;
    if (epilogue.gate) other.epilogue.gate += part.data - y.data;
    return other;
  }
};

template <class T>
struct WeightGrad : ConvShape {
  View<const T> x, grad_y;
  View<T> grad_weight;  // of all groups
  T* grad_bias;         // or null
};

// Winograd's weight gradient may be too noisy. Any but the plain method's may be NaN where it should not be.
enum class Verdict { kSound, kNoisy, kNotFinite };

template <class T>
struct MaxPool {
  View<const T> x;
  View<T> y;
  std::int64_t* indices;  // laid out like y, or null
  Axis rows, columns;
};

struct Span {
  std::int64_t start, stop, divisor;
};

// Spans cover the larger array: x in the forward pass, y in the backward pass.
template <class T>
struct AvgPool {
  View<const T> x;
  View<T> y;
  const Span *rows, *columns;
};

template <class T>
struct Matrix {
  T* data;
  Index rows, columns, row_stride, column_stride;

  T* at(Index i, Index j) const { return data + i * row_stride + j * column_stride; }
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix part(Range i, Range j) const {
    return {at(i.first, j.first), i.count, j.count, row_stride, column_stride};
  }
  View<T> view() const { return {data, {1, 1, rows, columns}, {0, 0, row_stride, column_stride}}; }
};

template <class T>
struct Gemm {
  Matrix<const T> a, b;
  Matrix<T> c;
  T alpha, beta;

  Gemm part(Range rows, Range columns, Range depth) const {
    return {a.part(rows, depth), b.part(depth, columns), c.part(rows, columns), alpha, beta};
  }
};

enum class Activation { kIdentity, kRelu, kSigmoid, kTanh };

// Dense images, channels-last or planar.
struct Batch {
  Index images, channels, pixels;
  bool planar;
};

// (x - mean) * scale + shift by channel, and perhaps ReLU.
template <class T>
struct Norm : Batch {
  const T *x, *mean, *scale, *shift;
  bool relu;
};

struct Sgd {
  double lr, momentum, weight_decay;
};

struct Adam {
  double lr, beta1, beta2, eps, weight_decay;
  Index step;
};

}  // namespace convolt
