// Convolution with vectors along the input channels: each output is the dot product of a window and a filter,
// both read where they lie. No lane idles for want of filters, and no padding is multiplied.
#include "cpu/methods.h"

namespace convolt::CONVOLT_TARGET {
namespace {

// Adds the products of some outputs that all have the same live taps, which are all that `filters` holds.
// `corner` is the first output's input for the first of those taps.
void add_windows(const Conv<T>& conv, const T* corner, const View<const T>& filters, const View<T>& sums) {
  const Shape& x = conv.x.stride;
  const Index down = conv.rows.dilation * x[kH], across = conv.columns.dilation * x[kW];
  // A row of taps is one run if nothing lies between its pixels.
  const bool by_rows = across == conv.in_channels && filters.stride[kW] == conv.in_channels;
  const Shape taps{1, 1, filters.size[kH], by_rows ? 1 : filters.size[kW]}, outputs = sums.size;
  const Index runs = taps[kH] * taps[kW], length = conv.in_channels * (by_rows ? filters.size[kW] : 1),
              pixels = sums.count() / outputs[kC];
  const Scratch<Index> tables(2 * (runs + pixels));
  const Offsets of_x = pixel_offsets(taps, {0, 0, down, across}, tables),
                of_filters = pixel_offsets(taps, filters.stride, tables + runs);
  const Shape windows{x[kN], 0, conv.rows.stride * x[kH], conv.columns.stride * x[kW]};
  Dots dots{pixels,
            outputs[kC],
            0,
            nullptr,
            pixel_offsets(outputs, windows, tables + 2 * runs),
            nullptr,
            filters.stride[kN],
            sums.data,
            pixel_offsets(outputs, sums.stride, tables + 2 * runs + pixels),
            1};
  dots.streams = streams_pixels(conv);

  constexpr Index kMost = kDepthRun * kLanes;
  const Index pieces = ceil_div(length, kMost), passes = ceil_div(runs, std::max<Index>(kMost / length, 1));
  for (Index pass = 0; pass < passes; pass++) {
    const Range some = share(runs, passes, pass);
    dots.runs = some.count;
    for (Index i = 0; i < pieces; i++) {
      const Range piece = share(length, pieces, i, kLanes);
      dots.depth = piece.count;
      dots.a = corner + piece.first, dots.b = filters.data + piece.first;
      dots.a_runs = of_x, dots.b_runs = of_filters;
      skip(dots.a, dots.a_runs, some.first);
      skip(dots.b, dots.b_runs, some.first);
      add_dots(dots);
    }
  }
}

}  // namespace

// `packed` holds the filters with adjacent channels, unless they have those anyway.
void dots_group(const ConvTask& task, Index group) {
  const Conv<T>& conv = task.conv;
  const Block& block = task.block;
  const Range out{group * conv.out_channels + task.channels.out.first, task.channels.out.count};
  const Shape size = conv.filter_shape();
  const View<const T> all =
      task.packed ? pixel_major(task.packed + group * (conv.weights() / conv.groups), size, size[kC])
                  : conv.filters.group(group);
  const Scratch<T> buffer(round_up(block.pixels() * out.count, kLanes));
  const View<T> sums = pixel_major(buffer.data(), block.shape(out.count), out.count);
  copy(by_channel(conv.bias ? conv.bias + out.first : nullptr, sums.size), sums);
  conv.rows.for_each_band(block.rows, [&](Range rows, Range tap_rows) {
    conv.columns.for_each_band(block.columns, [&](Range columns, Range tap_columns) {
      if (!tap_rows.count || !tap_columns.count) return;
      add_windows(conv,
                  conv.x.at(block.images.first, group * conv.in_channels,
                            conv.rows.source(rows.first, tap_rows.first),
                            conv.columns.source(columns.first, tap_columns.first)),
                  all.slice(kN, task.channels.out).slice(kH, tap_rows).slice(kW, tap_columns),
                  sums.slice(kH, {rows.first - block.rows.first, rows.count})
                      .slice(kW, {columns.first - block.columns.first, columns.count}));
    });
  });
  if (early_relu(conv))
    for_each_vector(sums.count(), [&](Index i, Index n) { store(buffer + i, relu(load(buffer + i, n)), n); });
  finish(conv, block, out.first, sums);
}

}  // namespace convolt::CONVOLT_TARGET
