// Depthwise convolution, and groups of a few channels, by strips. Vectors go along the channels, or along the
// width of each plane.
#include "cpu/methods.h"
#include "cpu/strips.h"

namespace convolt::CONVOLT_TARGET {
namespace {

using List = std::span<const Strips>;

// Packed filters go [input channel of a group][tap][output channel].
struct Convolve {
  const T *filters, *bias;
  bool with_relu;
  bool streams = false, alternates = false;  // whether results go past the caches, or to every other cell

  template <class Visit>
  CONVOLT_INLINE void operator()(const Visit& visit) const {
    Vec sums[kStrips][kStrip];
    const auto each = [&](auto body) CONVOLT_INLINE {
      CONVOLT_UNROLL
      for (int i = 0; i < kStrips * kStrip; i++) body(sums[i / kStrip][i % kStrip]);
    };
    const Index k = visit.channel;
    const Vec start = !bias ? Vec{} : Visit::kOfPlane ? splat(bias[k]) : load(bias + k, visit.y_lanes);
    each([&](Vec& sum) CONVOLT_INLINE { sum = start; });

    const T* const filter = filters + k;
    visit.for_each_line([&]<int Taps>(Index tap, auto slide) CONVOLT_INLINE {
      Vec weights[Taps];
      CONVOLT_UNROLL
      for (int t = 0; t < Taps; t++, tap = in_register(tap + visit.steps.weight))
        weights[t] = in_register(Visit::kOfPlane ? splat(filter[tap]) : load(filter + tap));
      slide([&](int strip, int i, int t, Vec input) CONVOLT_INLINE { sums[strip][i] += weights[t] * input; });
    });
    if (with_relu) each([](Vec& sum) CONVOLT_INLINE { sum = relu(sum); });

    const auto write = [&](auto put) CONVOLT_INLINE {
      visit.for_each_output([&](int strip, int i, T* to, Index n)
                                CONVOLT_INLINE { put(to, sums[strip][i], n); });
    };
    if (Visit::kOfPlane && alternates)
      return write([](T* to, Vec sum, Index n) { store_alternate(to, sum, n); });
    if (Visit::kOfPlane) return write([](T* to, Vec sum, Index n) { store(to, sum, n); });
    if (streams) return write([](T* to, Vec sum, Index) { stream(to, sum); });
    if (whole(visit.y_lanes)) return write([](T* to, Vec sum, Index) { store(to, sum); });
    const Lanes used = Lanes::of({0, visit.y_lanes}).held();
    write([&](T* to, Vec sum, Index) { used.store(to, sum); });
  }
};

// Adds to the sum of each channel's bias, and to those of its taps, which follow `pitch` later. Outputs
// outside the block get a gradient of zero.
struct Correlate {
  T* sums;
  Index channel_stride, pitch;

  template <class Visit>
  CONVOLT_INLINE void operator()(const Visit& visit) const {
    T* const bias = sums + visit.channel * channel_stride;
    Vec grads[kStrips][kStrip] = {}, totals[kStrips] = {};
    visit.for_each_output([&](int strip, int i, const T* grad, Index n)
                              CONVOLT_INLINE { totals[strip] += grads[strip][i] = load(grad, n); });
    store(bias, load(bias) + (kStrips > 1 ? totals[0] + totals[kStrips - 1] : totals[0]));

    T* const filter = bias + pitch;
    visit.for_each_line([&]<int Taps>(Index tap, auto slide) CONVOLT_INLINE {
      // Few taps need more sums to keep the pipes busy.
      constexpr int kChains = Taps <= 5 ? kStrips : 1;
      Vec taps[kChains][Taps] = {};
      slide([&](int strip, int i, int t, Vec input)
                CONVOLT_INLINE { taps[i % kChains][t] += grads[strip][i] * input; });
      T* sum = filter + tap;
      CONVOLT_UNROLL
      for (int t = 0; t < Taps; t++, sum = in_register(sum + visit.steps.weight))
        store(sum, load(sum) + (kChains > 1 ? taps[0][t] + taps[kChains - 1][t] : taps[0][t]));
    });
  }
};

// Memory that is fetched in its order is a row of strips ahead, and this many elements.
constexpr Index kAheadOfRow = 1024;

enum class Prefetch { kNothing, kInputs, kBoth };

// Calls `kernel(visit)` for all strips and each vector of whole groups.
template <int Stride, Vectors Kind, class Element, class Kernel>
[[gnu::noinline, gnu::flatten]] void walk_pixels(List list, const Patch::Steps steps, const ConvShape& shape,
                                                 const View<const T> x, const View<Element> y, Prefetch fetch,
                                                 const Kernel kernel) {
  const Index in = Kind == kOfGroups ? shape.in_channels : 1,
              out = Kind == kOfGroups ? shape.out_channels : 1;
  const Index together = kLanes / std::max(in, out);
  const IntVec leaders = lane_numbers() / Int(out) * Int(in);
  // Each vector of channels fetches a share of the rows that later strips are the first to read. Where
  // strips are few or do not follow one another, it takes the next part of the memory instead.
  const bool in_order = y.size[kW] <= 2 * kStrip || shape.rows.stride != Stride || steps.cell != x.stride[kW];
  const Index reach = shape.rows.reach({0, kStrips}).count,
              fresh_rows = (reach - kStrips * Stride) * x.stride[kH];
  const auto part = [&](const auto& array, Index span, Index rows) {
    const Index visits = std::ssize(list) * ceil_div(y.size[kC], together * out);
    const Index all = std::min(array.size[kH] * array.stride[kH], span + rows * array.stride[kH]);
    return std::clamp<Index>(all / visits, 1,
                             16 * Ahead<1>::kAll);  // rows may run backwards, or lie far apart
  };
  const Index x_part = in_order ? part(x, list.back().input - list[0].input, kStrips * shape.rows.stride) : 1,
              y_part = in_order ? part(y, list.back().output - list[0].output, kStrips) : 1;
  Ahead<Stride> x_ahead{nullptr, fetch != Prefetch::kNothing ? ceil_div(x_part, Ahead<Stride>::kAll) : 0};
  Ahead<1> y_ahead{nullptr, fetch == Prefetch::kBoth};
  if (!in_order) x_ahead.row_stride = x.stride[kH], y_ahead.row_stride = y.stride[kH];
  const Index x_step = in_order ? x_part : together * in * kStrip * Stride,
              y_step = in_order ? y_part : together * out * kStrip;
  for (Index n = 0; n < x.size[kN]; n++) {
    x_ahead.data = x.at(n, 0, std::min(reach, x.size[kH])) + std::max<Index>(list[0].input, 0) + kAheadOfRow;
    y_ahead.data = y.at(n, 0, std::min<Index>(kStrips, y.size[kH])) + list[0].output + kAheadOfRow;
    for (const Strips& strips : list) {
      if (const Strips& later = *std::min(&strips + 2 / Stride, &list.back()); !in_order) {
        x_ahead.data = x.at(n, 0) + later.input + fresh_rows;
        y_ahead.data = y.at(n, 0) + later.output;
      }
      for (Index c = 0, k = 0; k < y.size[kC];
           c += together * in, k += together * out, x_ahead.data += x_step, y_ahead.data += y_step) {
        kernel(
            Visit<Stride, Kind, Element>{.strips = strips,
                                         .steps = steps,
                                         .x = x.at(n, 0) + c,
                                         .y = y.at(n, 0) + k,
                                         .channel = k,
                                         .x_ahead = x_ahead,
                                         .y_ahead = y_ahead,
                                         .x_lanes = Lanes::of({0, std::min(together * in, x.size[kC] - c)}),
                                         .y_lanes = std::min(together * out, y.size[kC] - k),
                                         .leaders = leaders});
      }
    }
  }
}

// The same for each plane of `y`, whose channels are `out`. The rows of `x` are contiguous.
template <int Stride, class Element, class Kernel>
[[gnu::noinline, gnu::flatten]] void walk_planes(List list, const Patch::Steps steps, const ConvShape& shape,
                                                 const View<const T> x, const View<Element> y, Range out,
                                                 const Kernel kernel) {
  for (Index n = 0; n < x.size[kN]; n++) {
    Index group = out.first / shape.out_channels, place = out.first % shape.out_channels;
    for (Index k = 0; k < out.count; k++) {
      const T* const plane = x.at(n, group * shape.in_channels);
      if (++place == shape.out_channels) place = 0, group++;
      Ahead<Stride> x_ahead{plane + list[0].input + kStrip * Stride * x.stride[kH] + kAheadOfRow};
      Ahead<1> y_ahead{y.at(n, k) + list[0].output + kStrip * y.stride[kH] + kAheadOfRow};
      for (const Strips& strips : list) {
        kernel(Visit<Stride, kOfColumns, Element>{strips, steps, plane, y.at(n, k), k, x_ahead, y_ahead});
        x_ahead.data += strips.count * strips.width * Stride * Stride;
        y_ahead.data += strips.count * strips.width;
      }
    }
  }
}

template <class Element, class Kernel>
void slide_along_rows(const ConvShape& shape, const Block& block, const Input& input, const View<Element>& y,
                      Index pitch, Prefetch fetch, Kernel kernel) {
  const View<const T> x = input.view();
  const Patch patch(shape, block, x.stride, y.stride, pitch, false);
  if (input.staged() || x.stride[kW] != x.size[kC] || shape.rows.stride > 2 * shape.rows.taps)
    fetch = Prefetch::kNothing;
  constexpr std::array kWalks{
      walk_pixels<1, kOfChannels, Element, Kernel>, walk_pixels<2, kOfChannels, Element, Kernel>,
      walk_pixels<1, kOfGroups, Element, Kernel>, walk_pixels<2, kOfGroups, Element, Kernel>};
  const auto walk = kWalks[(shape.in_channels * shape.out_channels > 1) * 2 + patch.sliding.stride - 1];
  patch.for_each_list([&](List list) { walk(list, patch.steps, shape, x, y, fetch, kernel); });
}

template <class Element, class Kernel>
void slide_down_columns(const ConvShape& shape, const Block& block, const View<const T>& images,
                        const View<Element>& y, Range out, Index pitch, Kernel kernel) {
  const View<const T> x = shape.inputs_of(block).of(images, {0, images.size[kC]});
  const Patch patch(shape, block, x.stride, y.stride, pitch, true);
  const auto walk =
      patch.sliding.stride == 1 ? walk_planes<1, Element, Kernel> : walk_planes<2, Element, Kernel>;
  patch.for_each_list([&](List list) { walk(list, patch.steps, shape, x, y, out, kernel); });
}

Convolve convolve(const ConvTask& task, Range out) {
  const T* const bias = task.conv.bias;
  return {task.packed + out.first, bias ? bias + out.first : nullptr, early_relu(task.conv)};
}

// Whether every vector of results is a whole cache line.
bool fills_lines(const ConvShape& shape, const View<T>& y) {
  return kMachine.has_line_vectors() && in_whole_lines(y) && kLanes % shape.out_channels == 0 &&
         shape.in_channels <= shape.out_channels;
}

// Hands over sums that go [bias, then each input channel and tap][output channel].
void add_sums(const GradientRound& round, T* sums, Index pitch, Range out) {
  const WeightGrad<T>& p = round.sum.problem;
  round.add_bias(pixel_major(sums, {1, out.count, 1, 1}, pitch), out.first);
  // A gradient that is not finite has to show, even where its window holds nothing but padding.
  for (Index k = 0; k < out.count; k++) sums[pitch + k] += 0 * sums[k];
  const Shape size{out.count, p.in_channels, p.rows.taps, p.columns.taps};
  round.add_filters(View<T>{sums + pitch, size, {1, p.taps() * pitch, p.columns.taps * pitch, pitch}},
                    out.first, 0);
}

}  // namespace

void pack_depthwise(const ConvShape& shape, const Filters<const T>& filters, T* to) {
  const Index pitch = depthwise_pitch(shape);
  zero(to, shape.in_channels * shape.taps() * pitch);
  for (Index k = 0; k < shape.out_channels; k++) {
    for (Index c = 0; c < shape.in_channels; c++) {
      const View<const T> from = filters.across_groups(shape.groups, k, c);
      copy(from, tap_major(to + c * shape.taps() * pitch + k, from.size, pitch)
                     .slice(kN, {0, shape.groups}, shape.out_channels));
    }
  }
}

void depthwise_task(const ConvTask& task) {
  if (task.plan.pixelwise) return pixelwise_task(task);
  const auto& [conv, plan, packed, block, channels, number] = task;
  const Range in = channels.groups.times(conv.in_channels), out = channels.groups.times(conv.out_channels);
  const Input x(conv.inputs_of(block).of(conv.x, in), plan.staged && in.count > 1);
  const Results results(conv, block, out);
  const View<T>& y = results.view();
  Convolve kernel = convolve(task, out);
  kernel.streams = conv.past_caches && results.in_place() && fills_lines(conv, y);
  // Fetching results slows a layer that fits the caches. A phase of a stride does not know if it does.
  const bool cold =
      outgrows_caches((conv.x.count() + conv.y.count()) * sizeof(T)) || conv.y.stride[kW] != conv.y.size[kC];
  slide_along_rows(conv, block, x, y, depthwise_pitch(conv),
                   cold && !kernel.streams ? Prefetch::kBoth : Prefetch::kInputs, kernel);
  if (kernel.streams) finish_streaming();
  finish(conv, block, out.first, y);
}

void depthwise_planar_task(const ConvTask& task) {
  const auto& [conv, plan, packed, block, channels, number] = task;
  const Range out = channels.outputs(conv.out_channels);
  const View<T> y = block.of(conv.y, out);
  Convolve kernel = convolve(task, out);
  kernel.alternates = y.stride[kW] == 2;
  slide_down_columns(conv, block, conv.x, y, out, depthwise_pitch(conv), kernel);
  finish(conv, block, out.first, y);
}

void depthwise_round(const GradientRound& round) {
  const WeightGrad<T>& p = round.sum.problem;
  const Range in = round.channels.groups.times(p.in_channels),
              out = round.channels.groups.times(p.out_channels);
  const Index pitch = round_up(out.count, kLanes) + kLanes, size = (p.taps() * p.in_channels + 1) * pitch;
  const Scratch<T> totals(size), block_sums(size);
  zero(totals, size);
  for (Index b = round.blocks.first; b < round.blocks.end(); b++) {
    const Block block = round.sum.plan.blocks[b];
    const Input x(p.inputs_of(block).of(p.x, in), round.sum.plan.staged && in.count > 1),
        grad(block.of(p.grad_y, out));
    zero(block_sums, size);
    slide_along_rows(p, block, x, grad.view(), pitch, Prefetch::kBoth, Correlate{block_sums, 1, pitch});
    add(block_sums, totals, size);
  }
  add_sums(round, totals, pitch, out);
}

void depthwise_planar_round(const GradientRound& round) {
  const WeightGrad<T>& p = round.sum.problem;
  const Range out = round.channels.outputs(p.out_channels);
  const Index rows = p.taps() * p.in_channels + 1;
  const Scratch<T> totals(rows * out.count), sums(rows * out.count * kLanes);
  zero(totals, rows * out.count);
  for (Index b = round.blocks.first; b < round.blocks.end(); b++) {
    const Block block = round.sum.plan.blocks[b];
    zero(sums, rows * out.count * kLanes);
    slide_down_columns(p, block, p.x, block.of(p.grad_y, out), out, kLanes,
                       Correlate{sums, rows * kLanes, kLanes});
    for (Index k = 0; k < out.count; k++) {
      for (Index i = 0; i < rows; i++)
        totals[i * out.count + k] += sum_lanes(load(sums + (k * rows + i) * kLanes));
    }
  }
  add_sums(round, totals, out.count, out);
}

}  // namespace convolt::CONVOLT_TARGET
