// Direct convolution with vectors along the width, so that no lane idles when there are few output channels.
//
// In a slab of planes, a tap of all outputs is one long run, provided that the outputs take the slab's row
// length too. The few extra outputs at the end of each row are computed and dropped.
#include <optional>

#include "cpu/methods.h"

namespace convolt::CONVOLT_TARGET {
namespace {

// Where the taps of a slab's planes start: [channel][tap].
struct TapOffsets {
  const Index taps;
  Scratch<Index> table;
  Offsets offsets;

  TapOffsets(const Slab& slab, Index channels, Index plane)
      : taps(slab.row_axis.taps * slab.column_axis.taps),
        table(taps > 1 ? channels * taps : 0),
        offsets(plane) {
    if (taps == 1) return;
    Index* next = table;
    offsets = next;
    for (Index i = 0; i < slab.row_axis.taps; i++) {
      for (Index j = 0; j < slab.column_axis.taps; j++) *next++ = slab.row_tap(i) + slab.column_tap(j);
    }
    for (Index i = 0; i < (channels - 1) * taps; i++) next[i] = table[i] + plane;
  }
};

// The block's outputs, laid out like a run of its slab.
View<T> like_slab(const Slab& slab, T* data, Index channels, Index plane) {
  return {data, slab.block.shape(channels), {slab.image_cells(), plane, slab.columns.length, 1}};
}

// Whether each plane of the block's outputs is one run, with the slab's row length.
bool lies_like(const Slab& slab, const View<const T>& y) {
  return y.stride[kW] == 1 &&
         (y.size[kH] == 1 || (y.stride[kH] == y.size[kW] && y.size[kW] == slab.columns.length));
}

// Images with few rows of padding between them make one run.
Index images_a_run(const Slab& slab, bool in_place) {
  return !in_place && slab.image_cells() - slab.block.rows.count * slab.columns.length <= 2 * kLanes
             ? slab.block.images.count
             : 1;
}

Index cells_spanned(const Slab& slab, Index images) {
  return slab.cell(images - 1, slab.block.rows.count - 1, slab.block.columns.count);
}

// A slab's planes. Runs of whole vectors, but for `odd` pixels, are read where they lie, unless many filters
// would each pay for long runs that are unaligned or in the same cache sets.
class PlanarInputs {
  static bool suits(const ConvShape& shape, const View<const T>& x, Index odd) {
    const Index plane = x.stride[kC];
    const bool orderly = is_aligned(x.data) && plane % kLanes == 0 && plane % (8 * kLine) != 0;
    return shape.is_one_run() && x.stride[kW] == 1 && x.size[kN] == 1 && x.size[kW] % kLanes == odd &&
           (orderly || shape.out_channels < kManyFilters || (odd && plane < kPanel));
  }

  std::optional<Scratch<T>> copy_;

 public:
  const T* data;
  Index plane;

  PlanarInputs(const ConvShape& shape, const View<const T>& x, const Slab& slab, Index odd = 0) {
    const View<const T> run = x.slice(kN, slab.block.images).slice(kW, slab.block.columns);
    data = run.data, plane = run.stride[kC];
    if (suits(shape, run, odd)) return;
    plane = kMachine.odd_lines(slab.cells() + kLanes);
    data = copy_.emplace(x.size[kC] * plane);
    load_planes(x, slab, plane, *copy_);
  }
};

// What an image of the next block reads of each plane, from `channel` on, if that is about one run.
Upcoming next_inputs(const Conv<T>& conv, const Block& next, Index image, Index channel) {
  if (image >= next.images.count) return {};
  const View<const T> x = conv.inputs_of(next).of(conv.x, {channel, 1});
  const Index span = (x.size[kH] - 1) * x.stride[kH] + x.size[kW],
              pixels = next.rows.count * next.columns.count;
  if (x.stride[kW] != 1 || span <= 0 || span > 4 * pixels) return {};
  return {x.at(image, 0), span + kLine, x.stride[kC]};
}

// The product for many filters, which may come from memory. It takes `bytes` of them at a time and fetches
// the next. The last `odd` pixels get vectors along their sums.
void multiply_by_filters(const Product& whole, Index bytes, Index run, Index odd) {
  const Index depth = whole.depth, columns = whole.columns - odd;
  const Scratch<T> inputs(odd * depth);
  for (Index i = 0; i < odd; i++) {
    for (Index k = 0; k < depth; k++) inputs[i * depth + k] = whole.b.data[whole.b.steps[k] + columns + i];
  }
  constexpr Index kUnit = kTileRows * kNarrowTileRows / 2;
  for_each_piece({0, whole.rows}, round_up(kMachine.fitting(bytes, depth), kUnit), [&](Range filters) {
    Product part = whole;
    part.rows = filters.count;
    part.columns = columns;
    part.a.data += filters.first * depth;
    part.c.data += whole.c.rows[filters.first];
    if (part.row_bias) part.row_bias += filters.first;
    part.upcoming[0] = {part.a.data + filters.count * depth,
                        std::min(filters.count, whole.rows - filters.end()) * depth};
    const auto [next, count, stride] = whole.upcoming[0];
    part.upcoming[1] = {next + count * filters.first / whole.rows,
                        ceil_div(count * filters.count, whole.rows), stride};
    if (columns) multiply_in_runs(part, run);
    if (!odd) return;
    const auto each = [&](auto body) {
      for (Index k = 0; k < part.rows; k++) {
        for (Index i = columns; i < whole.columns; i++) body(part.c.data[part.c.rows[k] + i], k);
      }
    };
    each([&](T& sum, Index k) { sum = part.row_bias ? part.row_bias[k] : 0; });
    add_dots({part.rows, odd, depth, part.a.data, depth, inputs, depth, part.c.data + columns,
              part.c.rows.stride, 1});
    if (part.relu) each([](T& sum, Index) { sum = relu(splat(sum))[0]; });
  });
}

}  // namespace

// `packed` holds the filters in C order.
void planar_task(const ConvTask& task) {
  const auto& [conv, plan, packed, block, channels, number] = task;
  const Slab slab(conv.rows, conv.columns, block, plan.unfolded);
  const Index depth = conv.taps() * conv.in_channels;
  const Range in = channels.groups.times(conv.in_channels);
  const Range out = channels.outputs(conv.out_channels);
  const View<T> y = block.of(conv.y, out);
  const bool in_place = !conv.epilogue.pool && lies_like(slab, y);
  const Index out_plane = kMachine.odd_lines(slab.run_cells());
  const Scratch<T> outputs(in_place ? 0 : out.count * out_plane);
  const View<T> results = in_place ? y : like_slab(slab, outputs, out.count, out_plane);

  const Index images = images_a_run(slab, in_place), cells = cells_spanned(slab, images);
  const Index odd = plan.streams_filters ? odd_pixels(cells, depth, kMachine) : 0;
  const PlanarInputs inputs(conv, conv.x.slice(kC, in), slab, odd);
  const TapOffsets steps(slab, conv.in_channels, inputs.plane);
  const Block next = conv.taps() == 1 ? task.next() : Block{};
  for (Index g = 0; g < channels.groups.count; g++) {
    const Index k = g * channels.out.count;
    for (Index image = 0; image < block.images.count; image += images) {
      const Product::Left filters{packed + (out.first + k) * depth, depth, 1};
      const Product::Right planes{inputs.data + g * conv.in_channels * inputs.plane + slab.cell(image, 0, 0),
                                  steps.offsets};
      const Product::Result sums{results.at(image, k), results.stride[kC],
                                 in_place && waits_for_stores(conv) ? 2 * kPanel : 0};
      Product product{channels.out.count, cells, depth, filters, planes, sums};
      product.row_bias = conv.bias ? conv.bias + out.first + k : nullptr;
      product.relu = early_relu(conv);
      product.upcoming[0] = next_inputs(conv, next, image, in.first + g * conv.in_channels);
      if (plan.streams_filters) {
        // So few filters at a time gain little from inputs in the first-level cache, so runs can be long.
        multiply_by_filters(product, 32 << 10, 2 * kDepthRun, odd);
      } else if (product.rows > kMachine.fitting(l2_cache_bytes() / 2, depth)) {
        multiply_by_filters(product, l2_cache_bytes() / 4, kDepthRun, 0);
      } else {
        multiply_in_runs(product, kDepthRun);
      }
    }
  }
  finish(conv, block, out.first, results);
}

// The extra outputs get a gradient of zero.
void planar_round(const GradientRound& round) {
  const WeightGrad<T>& p = round.sum.problem;
  const Channels& channels = round.channels;
  const Index groups = channels.groups.count, rows = p.taps() * p.in_channels;
  const Range out = channels.outputs(p.out_channels);
  const View<const T> x = p.x.slice(kC, {channels.groups.first * p.in_channels, groups * p.in_channels});
  const Scratch<T> sums(rows * out.count);
  zero(sums, rows * out.count);
  for (Index i = round.blocks.first; i < round.blocks.end(); i++) {
    const Slab slab(p.rows, p.columns, round.sum.plan.blocks[i], round.sum.plan.unfolded);
    const View<const T> given = slab.block.of(p.grad_y, out);
    const bool in_place = lies_like(slab, given);
    const Index out_plane = kMachine.odd_lines(slab.run_cells());
    const Scratch<T> padded(in_place ? 0 : out.count * out_plane);
    const PlanarInputs inputs(p, x, slab);
    const TapOffsets taps(slab, p.in_channels, inputs.plane);
    View<const T> grads = given;
    if (!in_place) {
      zero(padded, out.count * out_plane);
      copy(given, like_slab(slab, padded, out.count, out_plane));
      grads = like_slab(slab, padded, out.count, out_plane);
    }
    const Index images = images_a_run(slab, in_place), cells = cells_spanned(slab, images);
    // Short runs share a sum, as far as they stay in the first-level cache.
    const Index runs = given.size[kN] / images,
                together = std::max<Index>(kDotRun / ceil_div(cells, kLanes), 1);
    for_each_piece({0, runs}, together, [&](Range some) {
      for_each_piece({0, cells}, kDepthRun * kLanes, [&](Range run) {
        for (Index g = 0; g < groups; g++) {
          const Index k = g * channels.out.count;
          add_dots({rows, channels.out.count, run.count,
                    inputs.data + g * p.in_channels * inputs.plane + slab.cell(some.first, 0, run.first),
                    taps.offsets, grads.at(some.first, k) + run.first, grads.stride[kC], sums + k, out.count,
                    1, some.count, slab.image_cells(), grads.stride[kN]});
        }
      });
    });
    round.add_bias(
        View<const T>{grads.data, {runs, out.count, 1, cells}, {grads.stride[kN], grads.stride[kC], 0, 1}},
        out.first);
  }
  const View<T> filters{sums,
                        {out.count, p.in_channels, p.rows.taps, p.columns.taps},
                        {1, p.taps() * out.count, p.columns.taps * out.count, out.count}};
  round.add_filters(filters, out.first, 0);
}

}  // namespace convolt::CONVOLT_TARGET
