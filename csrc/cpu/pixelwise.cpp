// Depthwise convolution of two pixels at a time, through all their channels. It loads an input again for each
// tap, but takes memory in its order and in whole cache lines, whatever the stride and the dilation.
#include "cpu/methods.h"

namespace convolt::CONVOLT_TARGET {
namespace {

// Outputs of a row that have the same live taps.
struct Band {
  View<const T> windows;  // (output, channel, live tap, live tap)
  View<const T> filters;  // the live taps
  const T* bias;
  T* y;
  Index y_step;
  bool with_relu, streams;

  template <int Pixels, int Vectors>
  CONVOLT_INLINE void tile(Index pixel, Index channel, Index lanes = kLanes) const {
    Vec sums[Pixels][Vectors];
    const auto each = [&](auto body) CONVOLT_INLINE {
      CONVOLT_UNROLL
      for (int i = 0; i < Pixels * Vectors; i++)
        body(sums[i / Vectors][i % Vectors], i / Vectors, i % Vectors * kLanes);
    };
    each([&](Vec& sum, int, Index c) { sum = bias ? load(bias + channel + c, lanes) : Vec{}; });
    const Index across = windows.stride[kW], next_tap = filters.stride[kW], apart = windows.stride[kN];
    for (Index i = 0; i < filters.size[kH]; i++) {
      const T *x = windows.at(pixel, 0, i) + channel, *weights = filters.at(0, 0, i) + channel;
      for (Index left = filters.size[kW]; left; left--) {
        const T* const inputs[2] = {x, in_register(x + apart)};
        each([&](Vec& sum, int p, Index c) { sum += load(weights + c) * load(inputs[p] + c, lanes); });
        x = in_register(x + across), weights = in_register(weights + next_tap);
      }
    }
    if (with_relu) each([](Vec& sum, int, Index) { sum = relu(sum); });
    T* const first = in_register(y + pixel * y_step + channel);
    T* const outputs[2] = {first, in_register(first + y_step)};
    if (streams) return each([&](Vec sum, int p, Index c) { stream(outputs[p] + c, sum); });
    each([&](Vec sum, int p, Index c) { store(outputs[p] + c, sum, lanes); });
  }

  template <int Pixels>
  CONVOLT_INLINE void all_channels(Index pixel) const {
    const Index channels = windows.size[kC];
    Index c = 0;
    for (; c + 4 * kLanes <= channels; c += 4 * kLanes) tile<Pixels, 4>(pixel, c);
    if (c + 2 * kLanes <= channels) tile<Pixels, 2>(pixel, c), c += 2 * kLanes;
    for (; c < channels; c += kLanes) tile<Pixels, 1>(pixel, c, std::min(kLanes, channels - c));
  }
};

[[gnu::noinline, gnu::flatten]] void convolve_band(const Band band) {
  const Index pixels = band.windows.size[kN];
  for (Index pixel = 0; pixel + 1 < pixels; pixel += 2) band.all_channels<2>(pixel);
  if (pixels % 2) band.all_channels<1>(pixels - 1);
}

}  // namespace

// `packed` is that of the strips.
void pixelwise_task(const ConvTask& task) {
  const Conv<T>& conv = task.conv;
  const Axis &rows = conv.rows, &columns = conv.columns;
  const Block& block = task.block;
  const Range channels = task.channels.groups;
  const Results results(conv, block, channels);
  const View<T>& y = results.view();
  const View<const T> x = conv.x.slice(kN, block.images).slice(kC, channels),
                      filters =
                          tap_major(task.packed + channels.first, conv.filter_shape(), depthwise_pitch(conv));
  const Shape steps{columns.stride * x.stride[kW], 1, rows.dilation * x.stride[kH],
                    columns.dilation * x.stride[kW]};
  const T* const bias = conv.bias ? conv.bias + channels.first : nullptr;
  const bool streams = conv.past_caches && results.in_place() && in_whole_lines(y);
  for (Index n = 0; n < block.images.count; n++) {
    for (Index h = block.rows.first; h < block.rows.end(); h++) {
      const Range down = rows.live_taps({h, 1});
      columns.for_each_band(block.columns, [&](Range outputs, Range across) {
        const T* const corner =
            x.at(n, 0, rows.source(h, down.first), columns.source(outputs.first, across.first));
        convolve_band({{corner, {outputs.count, channels.count, down.count, across.count}, steps},
                       filters.slice(kH, down).slice(kW, across),
                       bias,
                       y.at(n, 0, h - block.rows.first, outputs.first - block.columns.first),
                       y.stride[kW],
                       early_relu(conv),
                       streams});
      });
    }
  }
  if (streams) finish_streaming();
  finish(conv, block, channels.first, y);
}

}  // namespace convolt::CONVOLT_TARGET
