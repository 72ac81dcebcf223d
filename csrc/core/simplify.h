// Turning a problem into the equivalent one that is quickest to compute, and describing that to the planner.
#pragma once

#include "core/kernels.h"
#include "core/planner.h"

namespace convolt {

template <class T>
bool planar(const View<T>& array) {
  return !array.channels_adjacent() || array.size[kC] == 1;
}

template <class X, class Y>
Layouts layouts(const View<X>& x, const View<Y>& y) {
  return {planar(x), planar(y),
          x.stride[kW] == 1 && (y.stride[kW] == 1 || (y.stride[kW] == 2 && !std::is_const_v<Y>))};
}

// Whether the results will have left the caches, pushed by themselves and the inputs, before anybody reads
// them.
template <class T>
bool past_caches(const View<const T>& x, const View<T>& y, const Epilogue<T>& epilogue) {
  return !epilogue.add && !epilogue.gate &&
         outgrows_caches((y.count() + std::min(x.count() / 2, 2 * y.count())) * sizeof(T));
}

// Drops the taps that read nothing but padding. Returns the others.
template <class T>
View<T> drop_dead_taps(ConvShape& shape, View<T> filters) {
  shape.skips_padding = true;
  for (auto [axis, dim] : {std::pair{&shape.rows, kH}, {&shape.columns, kW}}) {
    const Range live = axis->live_taps({0, axis->outputs});
    if (!live.count) continue;
    *axis = axis->only(live);
    filters = filters.slice(dim, live);
  }
  return filters;
}

// Where a window covers a whole axis without padding, the cells of that axis are more input channels, if they
// and the channels are evenly spaced, in the same order, in `x` and in the filters.
template <class X, class W>
void fold_window(ConvShape& shape, View<X>& x, View<W>& filters) {
  const auto continues = [&](Dim outer, Dim inner) {
    return x.stride[outer] == x.size[inner] * x.stride[inner] &&
           filters.stride[outer] == x.size[inner] * filters.stride[inner];
  };
  for (const Dim dim : {kW, kH, kW}) {
    Axis& axis = dim == kH ? shape.rows : shape.columns;
    const bool covers = axis.outputs == 1 && axis.taps == axis.inputs && !axis.pad && axis.dilation == 1;
    if (shape.groups > 1 || axis.taps < 2 || !covers) continue;
    if (shape.in_channels == 1 || continues(kC, dim)) {
      x = x.swapped(kC, dim), filters = filters.swapped(kC, dim);
    } else if (!continues(dim, kC)) {
      continue;
    }
    x.size[kC] = filters.size[kC] = shape.in_channels *= axis.taps;
    x.size[dim] = filters.size[dim] = 1;
    axis = {1, 1, 1, 1, 1, 0};
  }
}

// The channels that folding adds must not cost a layer of few its exactness on small integers.
inline Algorithm permitted(Algorithm algorithm, const ConvShape& given) {
  if (std::min(given.in_channels, given.out_channels) >= kFewestChannels) return algorithm;
  if (algorithm == Algorithm::kWinograd) return Algorithm::kRowPairs;
  return algorithm == Algorithm::kAuto ? Algorithm::kExact : algorithm;
}

// Kernels like long rows. A pointwise convolution can take a whole plane for a row, and a narrow image can be
// turned on its side, or take the batch for its width.
template <class X, class Y, class W>
void lengthen_rows(ConvShape& shape, View<X>& x, View<Y>& y, View<W>& filters) {
  for (Axis* axis : {&shape.rows, &shape.columns}) {
    if (axis->outputs == 1) axis->stride = 1;
  }
  const auto swap_with_width = [&](Dim dim) { x = x.swapped(dim, kW), y = y.swapped(dim, kW); };
  const auto pointwise = [](Index size) { return Axis{size, size, 1, 1, 1, 0}; };
  if (shape.rows.is_pointwise() && shape.columns.is_pointwise() && x.size[kH] == y.size[kH] &&
      x.rows_unbroken() && y.rows_unbroken()) {
    x.size[kW] = y.size[kW] *= y.size[kH];
    x.size[kH] = y.size[kH] = 1;
    shape.rows = pointwise(1);
    shape.columns = pointwise(y.size[kW]);
  }
  // Rows of planes stay as they are if they are more than a point: turned, they would not be contiguous.
  const bool depthwise = shape.groups > 1 && shape.in_channels * shape.out_channels <= 4;
  // Nor are pixels of a few channels worth picking out of their rows for many filters.
  const bool first_layer = shape.in_channels <= 4 && shape.out_channels >= 16;
  const Index narrow = !planar(x) && !planar(y) && !first_layer ? kNarrow : depthwise ? 2 : 1;
  if (shape.columns.outputs > narrow) return;
  if (shape.rows.outputs > shape.columns.outputs * (shape.columns.outputs > 2 ? 2 : 1)) {
    swap_with_width(kH);
    filters = filters.swapped(kH, kW);
    std::swap(shape.rows, shape.columns);
  } else if (shape.columns.outputs == 1 && shape.columns.is_pointwise()) {
    swap_with_width(kN);
    shape.columns = pointwise(std::exchange(shape.images, 1));
  }
}

// The same convolution in the form that is quickest to compute. Padding times a weight that is not finite is
// NaN, so only `finite` weights can skip it.
template <class T>
Conv<T> simplified(Conv<T> conv, bool finite) {
  if (!conv.in_channels || !conv.taps()) {
    // An empty sum still gets its bias and epilogue: make it a sum of one zero.
    conv.out_channels *= std::exchange(conv.groups, 1);
    conv.in_channels = 1;
    conv.rows = {conv.rows.outputs, conv.rows.outputs, 1, 1, 1, 0};
    conv.columns = {conv.columns.outputs, conv.columns.outputs, 1, 1, 1, 0};
    conv.x = by_channel<T>(nullptr, {conv.images, 1, conv.rows.inputs, conv.columns.inputs});
    conv.filters = {by_channel<T>(nullptr, conv.filter_shape()), 0};
  }
  if (finite) conv.filters.first = drop_dead_taps(conv, conv.filters.first);
  fold_window(conv, conv.x, conv.filters.first);
  lengthen_rows(conv, conv.x, conv.y, conv.filters.first);
  return conv;
}

// See Layouts::filter_run.
template <class T>
Index filter_run(const Filters<T>& filters, Index groups) {
  const View<T>& first = filters.first;
  if (filters.c_ordered(groups) || first.stride[kN] <= 1 || first.stride[kC] <= 1) return 0;
  return first.size[kW] * (first.rows_unbroken() ? first.size[kH] : 1);
}

template <class T>
Planner planner(const Conv<T>& conv, Packing packing) {
  Layouts all = layouts(conv.x, conv.y);
  all.planar_filters = conv.filters.c_ordered(conv.groups);
  all.adjacent_filters = conv.filters.first.channels_adjacent();
  all.filter_run = filter_run(conv.filters, conv.groups);
  return {conv, all, kernels<T>().machine, false, packing, conv.epilogue.pool ? 2 : 1};
}

}  // namespace convolt
