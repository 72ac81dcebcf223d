// Costs and cuts of the direct and the planar method, which multiply slabs as the definition says.
#include <cmath>

#include "core/planner.h"

namespace convolt {
namespace {

constexpr Index kStreamedPanels = 4;  // of pixels that the planar method may stream its filters past
constexpr Index kTrimmedImages = 12;  // that fill two register tiles
constexpr Index kFewPixels = 400;     // that the direct method may take as one block

// The elements of a slab of `channels`. The planar method lays out its `outputs` like one run of it.
Index slab_elements(const Planner& p, const Plan& plan, Index channels, Index outputs) {
  if (plan.method != Method::kPlanar)
    return Slab::plain(p.rows, p.columns, plan.blocks.largest()).cells() * channels;
  const Slab slab(p.rows, p.columns, plan.blocks.largest(), plan.unfolded);
  return slab.cells() * channels + slab.run_cells() * outputs;
}

bool copies_nothing(const Planner& p, const Plan& plan) { return plan.trims && !p.layouts.planar_x; }

// Blocks of up to `pixels`, made smaller until their slab of `channels` fits a task's scratch.
void cut_pixels(const Planner& p, Plan& plan, Index pixels, Index channels, Index outputs, Index min_rows,
                Index multiple) {
  // Planes that are runs of pixels are cut into whole vectors, if that is easy.
  const bool planes = plan.method == Method::kPlanar;
  const Index width = p.columns.outputs, lanes = p.machine.lanes,
              whole = std::lcm(lanes / std::gcd(width, lanes), p.unit);
  for (;; pixels /= 2) {
    const bool one_row = p.rows.outputs == 1 && pixels >= p.machine.panel && !p.streams_filters();
    const bool few_rows = p.taps() == 1 && whole * width <= pixels && pixels < p.rows.outputs * width;
    const Index down = planes && few_rows ? whole : p.unit, across = planes && one_row ? lanes : p.unit;
    plan.blocks = {p.images, {p.rows.outputs, down}, {width, across}, pixels / (down * across), min_rows,
                   multiple};
    if (pixels <= 1 || copies_nothing(p, plan) ||
        slab_elements(p, plan, channels, outputs) <= p.machine.fitting(kTaskBytes / 4, 1))
      return;
  }
}

// Groups that a planar task takes at least, so that it moves whole vectors of a channels-last array.
Index groups_together(const Planner& p) {
  if (p.layouts.planar_x && p.layouts.planar_y) return 1;
  return std::min(p.groups, ceil_div(p.machine.lanes, std::min(p.in_channels, p.out_channels)));
}

// The pixels of a block. Those at the same place in several small images make the tiles that trimming needs.
Index direct_pixels(const Planner& p, bool trims) {
  constexpr Index kMost = 2048;
  const Index cached =
      p.machine.fitting(l2_cache_bytes() / 4, p.cells_an_output() * p.in_channels + p.panel());
  const Index images = p.machine.fitting(
      l2_cache_bytes(), std::max<Index>(p.rows.inputs * p.columns.inputs * p.in_channels, 1));
  const auto padded = [](const Axis& axis) { return double(axis.reach({0, axis.outputs}).count); };
  const Index cells = std::clamp<double>(padded(p.rows) * padded(p.columns) * p.in_channels, 1, kTaskBytes);
  const Index copied = p.layouts.planar_x ? p.machine.fitting(kTaskBytes / 4, cells) : images;
  const Index together =
      std::min({p.images, images, copied, kTrimmedImages}) * p.rows.outputs * p.columns.outputs;
  return std::clamp<Index>(trims && together <= kMost ? std::max(cached, together) : cached, 96, kMost);
}

// Whether packing is so much of the direct method's work that threads had better share out a single panel.
bool splits_panel(const Planner& p) {
  return !p.gradient && p.packing == Packing::kEachCall && p.groups == 1 && p.pixels() <= kFewPixels &&
         p.taps() * p.out_channels > 4 * p.pixels() * p.cells_an_output() &&
         p.out_channels >= 2 * p.machine.lanes && p.out_channels < 2 * p.machine.panel;
}

// Filters whose taps are adjacent are packed by transposing, which writes many taps of a chunk at a time.
Index uncrowded_chunk(const Planner& p) {
  const Index most = direct_chunk(p, p.machine);
  const bool transposes =
      p.packing == Packing::kEachCall && (p.layouts.planar_filters || p.layouts.filter_run);
  if (!transposes || !crowds_stores(p.taps(), most * p.panel() * p.machine.element_bytes)) return most;
  return ceil_div(p.in_channels, ceil_div(p.in_channels, most - 1));
}

// What the direct method pays for leaving out columns of padding. In each band of rows, a band of columns
// near a side makes a product for each row of taps, whose tile may be far from full.
double trimming(const Planner& p, double pixel_cycles) {
  constexpr double kProduct = 130;   // starting one
  constexpr double kFullTile = 6.7;  // pixels
  constexpr double kEdgeStore = 3;   // adding a vector of its sums to the others
  const Edges down(p.rows), across(p.columns);
  const double rows = double(p.images * p.rows.outputs), pixels = rows * across.outputs;
  const double blocks =
      std::ceil(rows / double(std::max<Index>(direct_pixels(p, true) / p.columns.outputs, 1)));
  const double patches =
      across.bands * std::min(blocks + down.bands * std::min(blocks, double(p.images)), rows);
  const double runs = double(p.rows.taps * ceil_div(p.in_channels, direct_chunk(p, p.machine)));
  const double run = patches * kProduct * double(ceil_div(p.out_channels, p.machine.panel)) +
                     pixels * p.vectors(p.out_channels) * kEdgeStore;
  const double idle = std::max(patches * kFullTile - pixels, 0.0) * pixel_cycles;
  return runs * run + idle + p.vectors(p.weights() / p.groups) * kCheck;
}

}  // namespace

Index direct_chunk(const ConvShape& shape, const Machine& machine) {
  // A narrow panel takes more of them in the same room, and a whole vector is worth sixteen times as much.
  const Index room = 2 * kDepthRun * ceil_div(machine.panel, round_up(shape.out_channels, machine.lanes));
  const Index whole_vector = std::clamp<Index>(16 * room / shape.taps(), 1, machine.lanes);
  const Index channels = std::max(room / shape.taps() / machine.lanes * machine.lanes, whole_vector);
  return std::min(channels, shape.in_channels);
}

// Every output has to keep a tap.
bool Planner::can_trim() const {
  const auto keeps = [](const Axis& axis) {
    return axis.dilation <= axis.inputs && axis.live_taps({0, 1}).count &&
           axis.live_taps({axis.outputs - 1, 1}).count;
  };
  return !gradient && (in_channels >= machine.lanes || in_channels * columns.taps >= 2 * machine.lanes) &&
         pads(outputs()) && keeps(rows) && keeps(columns);
}

Choice Planner::direct(bool trims) const {
  constexpr double kPixel = 6.1;  // its offsets
  constexpr double kTap = 2.6;    // the same for each tap of a channel
  const double depth = double(taps() * in_channels), width = vectors(out_channels);
  const double live =
      (trims || (skips_padding && !gradient) ? rows.live_share() : 1) * (trims ? columns.live_share() : 1);
  const double stores = width * (gradient ? 2 : std::ceil(depth / kDepthRun)) * kStore;
  const bool in_place = (!layouts.planar_x || in_channels <= 4) && (trims || !pads(outputs()));
  // A few channels are copied as they lie, in whole rows.
  const bool by_rows =
      layouts.planar_x ? in_channels <= machine.lanes / 2 : groups == 1 && in_channels < machine.lanes;
  const double cell = staging(in_channels, layouts.planar_x || by_rows, by_rows);
  const double moves = (in_place ? 0 : double(cells_an_output()) * (cell + cold_inputs())) +
                       (layouts.planar_y ? staging(out_channels, true, false) : 0);
  const double products =
      depth * live * multiply(taps() * in_channels, !layouts.planar_x || in_channels > machine.lanes / 2);
  const double pixel = products + stores + moves + kPixel;
  const double filters =
      depth * (width * (packing == Packing::kEachCall ? pack() + gradient * kStore : kMove) + kTap);
  // Each block fetches filters that no cache holds again.
  const bool uncached = !gradient && weights() / groups > machine.fitting(kSharedBytes, 1);
  const double again =
      uncached ? double(pixels() / direct_pixels(*this, trims)) * depth * width * kFromShared : 0;
  // Two threads that share an odd number of vectors take as long as if there were one more.
  const double work = splits_panel(*this)
                          ? (double(pixels()) * pixel + filters) * 2 * std::ceil(width / 2) / width
                          : double(pixels()) * pixel + double(fewest_blocks()) * filters;
  const double group = again + work + kTask;
  return {.method = Method::kDirect,
          .cycles = double(groups) * (group + (trims ? trimming(*this, products) : 0)),
          .chunk = uncrowded_chunk(*this),
          .trims = trims};
}

Index Planner::direct_bytes(const Plan& plan, Index channels) const {
  const Index block = plan.blocks.largest().pixels(),
              cells =
                  copies_nothing(*this, plan) ? 0 : Slab::plain(rows, columns, plan.blocks.largest()).cells();
  const Index filters = direct_chunk(*this, machine) * taps(),
              offsets = 4 * block + (taps() > 1 ? taps() * channels : 0);
  return (cells * machine.pitch(channels) + (block + filters) * panel()) * machine.element_bytes +
         offsets * Index(sizeof(Index));
}

void Planner::cut_direct(Plan& plan) const {
  const Index most = direct_pixels(*this, plan.trims);
  // Few pixels make one block, whose tasks each pack their own filters.
  const bool few = (pixels() <= std::min<Index>(4 * most, kFewPixels) && out_channels >= 2 * machine.panel) ||
                   splits_panel(*this);
  cut_pixels(*this, plan, few ? pixels() : most, in_channels, 0, rows_together(),
             few || groups > 1 ? 1 : plan.threads);
  if (splits_panel(*this) && plan.blocks.count() == 1) plan.out.unit = machine.lanes;
  spread(plan, plan.out, plan.blocks.count());
  const Index packed = groups * padded_outputs() * in_channels * taps() * machine.element_bytes;
  const bool affordable = packed <= kSharedBytes / 2 + 4 * weights() * machine.element_bytes;
  // Filters that one core packs are slow to reach another, so a few large blocks each pack their own.
  const Index own = plan.threads * (plan.blocks.largest().pixels() < 256 ? 1 : 4);
  plan.shared = packing != Packing::kEachCall || (plan.blocks.count() > own && affordable);
  plan.shared_bytes = plan.shared ? packed : 0;
  plan.task_bytes = direct_bytes(plan, in_channels);
}

void Planner::cut_direct_grad(Plan& plan) const {
  // A task's sums stay in the second-level cache, and make about a square.
  const Index sums = machine.fitting(l2_cache_bytes() / 2, taps());
  const Index side = std::max(machine.panel, Index(std::sqrt(double(sums * taps()))));
  plan.out.parts = ceil_div(plan.out.units(), ceil_div(side, machine.panel));
  const Index out = std::min(plan.out.largest(), padded_outputs());
  if (sums < out * machine.lanes) plan.in.unit = 1;
  plan.in.parts = ceil_div(plan.in.units(), std::max<Index>(sums / out / plan.in.unit, 1));
  const Index in = std::min(plan.in.largest(), in_channels);
  cut_pixels(*this, plan, taps() * in * out < 4096 ? 4 * kDepthRun : kDepthRun, in, 0, rows_together(),
             block_multiple(plan));
  choose_parts(plan, kPart + double(weights()) / double(machine.lanes) * 200);
  spread(plan, plan.out, plan.parts);
  spread(plan, plan.in, plan.parts);
  plan.task_bytes = direct_bytes(plan, in) + taps() * in * out * machine.element_bytes;
}

// With so few pixels, of each image if the kernel is 1x1, the planar method's tasks split the filters.
bool Planner::streams_filters() const {
  const Index together = taps() == 1 ? pixels() / images : pixels();
  return !gradient && together <= kStreamedPanels * machine.panel && out_channels >= 96 &&
         taps() * in_channels <= 32 * kDepthRun;
}

Choice Planner::planar(bool unfolded) const {
  constexpr double kLoad = 1.3;        // a vector of inputs, mostly from two cache lines
  constexpr double kBroadcast = 0.17;  // a weight
  constexpr double kLatency = 2.9;     // the least time of a step, however small the tile
  constexpr double kReduce = 1.3;      // vectors whose time it takes to add up the lanes of a sum
  constexpr double kOddSum = 8;        // steps whose time it takes to finish the sum of an odd pixel
  constexpr double kSpaced = 0.39;     // more for a copy, with each cell that it skips
  constexpr double kFetched = 0.5;     // the share of a copy that is left if its source is fetched ahead
  constexpr double kImage = 260;       // starting its product
  constexpr double kPlane = 33;        // setting up a plane of the slab
  constexpr double kBias = 48;         // adding up a plane of the gradient
  constexpr double kWeight = 4.5;      // bringing it into C order; a gradient's takes twice that
  constexpr double kWaste = 1.2;       // for tiles at the ends, and loads that miss
  constexpr double kWide = 1.5;        // more for the gradient of many filters
  const Runs across(columns, columns.outputs, unfolded), down(rows, rows.outputs);
  const Index together = groups_together(*this), cells = (rows.outputs - 1) * across.length + columns.outputs,
              odd = streams_filters() ? odd_pixels(cells, taps() * in_channels, machine) : 0;
  const double depth = double(taps() * in_channels), filters = double(out_channels);
  const double run = vectors(cells - odd) + double(odd) * (2 / double(machine.lanes) + kOddSum / depth);
  // A tile of up to six filters loads each vector of inputs once. Each image reads all the filters.
  const double step = std::max(filters * kMultiply, std::ceil(filters / 6) * kLoad + filters * kBroadcast);
  const double fetch = many_weights() && images > 1
                           ? filters * (streams_filters() ? kFromShared : kFromMemory) / double(machine.lanes)
                           : 0;
  const double products = depth * (gradient ? (run + kReduce) * step * (out_channels > 16 ? kWide : 1)
                                            : std::max(run * step, kLatency) + fetch);

  const auto moved = [&](Index height, Index width, Index channels, bool planar_array) {
    const Index count = height * (planar_array ? round_up(width, machine.lanes) : width);
    return double(count) * staging(together * channels, planar_array, true) / double(together);
  };
  // Where few rows fill the cache, those that blocks share are copied several times.
  const Index runs = down.count * across.count;
  const double shared = double((down.length - rows.outputs) * runs) * double(across.length * in_channels);
  const double copies = 1 + std::min(shared / double(machine.fitting(l2_cache_bytes() / 3, 1)), 3.0);
  const bool in_place = layouts.planar_y && across.length == columns.outputs && unit == 1;
  // A pointwise convolution of planes only has to fetch them.
  const bool fetched = layouts.planar_x && layouts.contiguous_rows &&
                       (gradient ? is_one_run() && out_channels < kManyFilters
                                 : taps() == 1 && rows.stride * columns.stride <= 4);
  const double spaced = layouts.planar_x && columns.stride > 1
                            ? 1 + kSpaced * double(std::min<Index>(columns.stride, 8) - 1)
                            : 1;
  const double moves =
      (fetched ? kFetched : copies) * spaced *
          moved(runs * down.length, across.length, in_channels, layouts.planar_x) +
      (fetched ? 0 : double(rows.outputs * columns.outputs * cells_an_output()) * cold_inputs()) +
      (in_place ? 0 : moved(rows.outputs, columns.outputs, out_channels, layouts.planar_y));
  const bool first_layer = in_place && layouts.planar_x && in_channels <= 4 && out_channels >= 16;
  const double image = products * ((fetched || first_layer) && !gradient ? 1 : kWaste) + moves +
                       filters * run * kStore * (1 + gradient) + (gradient ? filters * kBias : kImage);
  const double reordering =
      double(weights()) * kWeight * (gradient ? 2 : packing == Packing::kEachCall && !layouts.planar_filters);
  const double planes = double(in_channels) * kPlane;
  return {Method::kPlanar, double(groups) * (double(images) * image + planes) + reordering + kTask,
          in_channels, true, unfolded};
}

void Planner::cut_planar(Plan& plan) const {
  const Index together = groups_together(*this),
              runs = std::min(rows.stride, rows.taps) * Runs(columns, columns.outputs, plan.unfolded).count;
  const Index most =
      std::max(machine.fitting(l2_cache_bytes() / 4, together * (runs * in_channels + out_channels)),
               (taps() == 1 && !gradient ? 2 : 4) * machine.panel);
  // A task takes more groups if one image of them leaves room, or else a part of one group's filters.
  plan.groups.unit = together;
  const Index more =
      std::clamp<Index>(most / (rows.outputs * columns.outputs), 1, ceil_div(plan.groups.units(), 4));
  plan.groups.parts = ceil_div(plan.groups.units(), more);
  plan.out.unit = 1;
  if (plan.groups.largest() == 1) plan.out.parts = ceil_div(out_channels, 1024);
  const Index held = plan.groups.largest(),
              min_rows = plan.unfolded && layouts.planar_y ? 1 : std::min<Index>(2 * rows.taps - 1, 16);
  const bool by_filters = streams_filters();  // which changes bits, so its blocks must not follow the threads
  cut_pixels(*this, plan, by_filters ? kStreamedPanels * machine.panel : most / more, held * in_channels,
             held * plan.out.largest(), min_rows,
             plan.groups.parts > 1 || by_filters ? 1 : block_multiple(plan));
  plan.streams_filters = by_filters && taps() * in_channels >= machine.lanes && plan.blocks.count() <= images;
  plan.shared_bytes = weights() * machine.element_bytes;
  if (gradient) choose_parts(plan, kPart + 10 * double(weights()));
  if (plan.groups.largest() == 1 && out_channels >= 32)
    spread(plan, plan.out, gradient ? plan.parts : plan.blocks.count());
  const Index depth = taps() * in_channels, out = plan.out.largest();
  const Index elements = held * (slab_elements(*this, plan, in_channels, out) +
                                 4 * machine.line() * (in_channels + out) + (gradient ? depth * out : 0));
  plan.task_bytes = elements * machine.element_bytes + depth * Index(sizeof(Index));
}

}  // namespace convolt
