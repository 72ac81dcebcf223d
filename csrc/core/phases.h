// The input gradient as forward convolutions, one axis at a time.
#pragma once

#include <vector>

#include "core/problem.h"

namespace convolt {

// Every stride-th input, from `first` on, is reached by the same taps, `tap_step` apart. Its gradient is a
// stride-1 convolution along `axis` of the outputs' gradient with those taps in reverse.
struct Phase {
  Index first, last_tap, tap_step;
  Axis axis;
};

// The phases that some tap reaches.
inline std::vector<Phase> phases(const Axis& forward) {
  const Index stride = forward.stride, common = std::gcd(stride, forward.dilation), step = stride / common;
  std::vector<Phase> all;
  for (Index tap = 0; tap < std::min(step, forward.taps); tap++) {
    const Index taps = ceil_div(forward.taps - tap, step), last = tap + (taps - 1) * step;
    const Index offset = forward.source(0, last), first = (offset % stride + stride) % stride;
    if (first >= forward.inputs) continue;
    const Index inputs = ceil_div(forward.inputs - first, stride),
                dilation = taps > 1 ? forward.dilation / common : 1;
    all.push_back(
        {first, last, step, {forward.outputs, inputs, taps, 1, dilation, (offset - first) / stride}});
  }
  return all;
}

// Whether some inputs belong to none of them.
inline bool leaves_gaps(const Axis& forward, const std::vector<Phase>& all) {
  return std::ssize(all) < std::min(forward.stride, forward.inputs);
}

// The same phases, cut wherever a tap enters or leaves the outputs, and without the taps that read padding.
inline std::vector<Phase> without_padding(const std::vector<Phase>& all, Index stride) {
  std::vector<Phase> cut;
  for (const Phase& phase : all) {
    phase.axis.for_each_band({0, phase.axis.outputs}, [&](Range cells, Range taps) {
      Axis part = phase.axis.only(taps);
      part.outputs = cells.count;
      part.pad -= cells.first;
      cut.push_back({phase.first + cells.first * stride, phase.last_tap - taps.first * phase.tap_step,
                     phase.tap_step, part});
    });
  }
  return cut;
}

// The cells of `x`, or of its gradient, that belong to a pair of phases.
template <class T>
View<T> phase_cells(const View<T>& x, const ConvShape& whole, const Phase& row, const Phase& column) {
  return x.slice(kH, {row.first, row.axis.outputs}, whole.rows.stride)
      .slice(kW, {column.first, column.axis.outputs}, whole.columns.stride);
}

// The taps that reach them, in reverse and with the two kinds of channels swapped.
template <class T>
View<T> phase_taps(const View<T>& filters, const Phase& row, const Phase& column) {
  return filters.swapped(kN, kC)
      .slice(kH, {row.last_tap, row.axis.taps}, -row.tap_step)
      .slice(kW, {column.last_tap, column.axis.taps}, -column.tap_step);
}

}  // namespace convolt
