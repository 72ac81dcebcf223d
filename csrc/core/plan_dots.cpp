// The cost and the cut of the method that takes dot products along the input channels.
#include "core/planner.h"

namespace convolt {
namespace {

constexpr Index kDotPixels = 256, kDotFilters = 256;  // of a task, whose sums stay in the second-level cache

}  // namespace

// The offsets of a window's runs have to fit the scratch.
bool Planner::takes_dots() const { return !gradient && !layouts.planar_x && taps() <= 256 * kDepthRun; }

Choice Planner::dots() const {
  constexpr double kWindowLoad = 0.4;  // a vector of inputs, for each register tile
  constexpr double kUnaligned = 1.2;   // the factor for loads that take two cache lines
  constexpr double kWindowRun = 1.5;   // starting a run, for each pixel of a register tile
  constexpr double kLaneSum = 6.3;     // adding up the lanes of an output
  constexpr double kBand = 400;        // setting up outputs that have the same live taps
  constexpr double kFilterLoad = 1.3;  // a vector of filters, for each band
  constexpr double kFarFilter = 2;     // more for each register tile, if the weights are many
  constexpr double kApart = 60;        // a group's part of a pixel from memory, which nothing fetches ahead
  const bool by_rows = groups == 1 && columns.dilation == 1;
  const double live = double(taps()) * rows.live_share() * columns.live_share(),
               runs = by_rows ? double(rows.taps) * rows.live_share() : live;
  const double steps =
      live * double(in_channels) / double(machine.lanes) + (in_channels % machine.lanes ? runs / 2 : 0);
  const double filters = double(out_channels),
               tiles = double(ceil_div(out_channels, machine.panel / machine.lanes));
  const double step =
      (filters * kMultiply + tiles * kWindowLoad) * (in_channels % machine.lanes ? kUnaligned : 1);
  const double pixel = steps * (step + many_weights() * filters * kFarFilter / 6) +
                       tiles * (runs * kWindowRun + kDotTile) + filters * kLaneSum +
                       (groups > 1) * double(cells_an_output()) * coldness() * kApart +
                       (layouts.planar_y ? staging(out_channels, true, false) : 0);
  const double blocks = double(ceil_div(pixels(), kDotPixels));
  const double bands =
      std::min((Edges(columns).bands + 1) * (blocks + Edges(rows).bands * std::min(blocks, double(images))),
               double(pixels()));
  const double preparing =
      packing != Packing::kEachCall ? 0 : (layouts.adjacent_filters ? 0 : pack()) + pads(outputs()) * kCheck;
  const double group = double(pixels()) * pixel + bands * (kBand + steps * filters * kFilterLoad) + kTask / 2;
  return {Method::kDots, double(groups) * group + vectors(weights()) * preparing};
}

void Planner::cut_dots(Plan& plan) const {
  // Threads share out whichever there are more of.
  const bool by_filters = pixels() < out_channels || groups > 1;
  plan.blocks = {
      images,          {rows.outputs, unit},         {columns.outputs, unit}, kDotPixels / (unit * unit),
      rows_together(), by_filters ? 1 : plan.threads};
  plan.out.unit = machine.panel / machine.lanes;
  plan.out.parts = ceil_div(out_channels, kDotFilters);
  spread(plan, plan.out, plan.blocks.count());
  plan.shared = !layouts.adjacent_filters;
  plan.shared_bytes = plan.shared ? weights() * machine.element_bytes : 0;
  const Index block = plan.blocks.largest().pixels();
  plan.task_bytes =
      block * plan.out.largest() * machine.element_bytes + 2 * (block + taps()) * Index(sizeof(Index));
}

}  // namespace convolt
