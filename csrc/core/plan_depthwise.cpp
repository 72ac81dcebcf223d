// Costs and cuts of the depthwise methods.
#include "core/planner.h"

namespace convolt {
namespace {

constexpr double kStripWeight = 4.9;  // packing it

double packing_cycles(const Planner& p) {
  return p.packing == Packing::kEachCall ? double(p.weights()) * kStripWeight : 0;
}

// The cycles of one vector of outputs, and the outputs along a strip's axis that they are paid for.
struct StripCost {
  double cycles, outputs;

  StripCost(const Planner& p, bool down) {
    constexpr double kCell = 0.82;        // loading a vector of inputs
    constexpr double kPairOfCells = 2.3;  // loading two and taking their even lanes
    constexpr double kLine = 0.92;        // starting a line, for each output
    constexpr double kFarPlane = 5.1;     // an input channel more than the prefetches cover
    constexpr double kRowOutput = 5.7;    // fetching and storing a vector of a row
    constexpr double kPixelOutput = 9.9;  // the same for a vector of a pixel
    constexpr double kGradient = 1.3;     // its time over that of the forward pass
    const Sliding sliding(p, down, p.machine);
    const Axis &along = down ? p.rows : p.columns, &across = down ? p.columns : p.rows;
    const double runs = double(ceil_div(along.taps, sliding.most)), taps = double(along.taps);
    const double loads =
        (double(sliding.stride) * runs + taps / kStrip) * (down && across.stride > 1 ? kPairOfCells : kCell);
    const double line = (std::max(taps * kMultiply, loads) + runs * kLine) * (p.gradient ? kGradient : 1);
    // The rows of many planes are more than the processor follows.
    const int far =
        p.in_channels > (p.columns.inputs > 3 * p.machine.lanes ? 24 : 32) ? 3 : p.in_channels > 8;
    const double channel = double(across.taps) * p.rows.live_share() * line + far * kFarPlane;
    cycles = double(p.in_channels) * channel + (down ? kRowOutput : kPixelOutput);
    // A strip that is not full skips some of its work.
    outputs = double(round_up(along.outputs, kStrip * sliding.spacing) + along.outputs) / 2;
  }
};

// A strip of vectors that are shorter than a cache line visits each line several times. That does not pay if
// its outputs share few inputs, or if their lines evict each other.
bool goes_pixelwise(const Planner& p) {
  if (p.gradient || p.in_channels * p.out_channels > 1 || p.layouts.planar_x || p.layouts.planar_y ||
      p.machine.has_line_vectors() || p.groups < (p.taps() <= 4 ? 4 : 8) * p.machine.lanes)
    return false;
  const bool crowded = crowds_cache(p.groups * p.columns.dilation * p.machine.element_bytes);
  const bool light =
      p.columns.stride > 1 ? p.taps() <= 25 : p.taps() <= 9 && p.groups < 1024 && p.columns.outputs > kStrip;
  return p.columns.taps <= 2 * p.columns.stride || (crowded && light);
}

}  // namespace

bool Planner::is_depthwise() const {
  if (taps() * in_channels > 4 * kDepthRun) return false;  // its sums are single chains
  if (in_channels * out_channels == 1) return true;
  // If groups only multiply their channel, even one group a vector beats a pass over the pixels for each.
  const bool multiplies = groups > 1 && in_channels == 1 && !layouts.planar_y;
  const Index most_outputs = multiplies ? machine.lanes : machine.lanes / 2;
  return in_channels <= machine.lanes / 2 && out_channels <= most_outputs &&
         rows.reach({0, 2}).count + columns.reach({0, 2}).count <= 64;
}

bool Planner::slides_down() const {
  const Sliding sliding(*this, true, machine);
  return taps() * in_channels <= 4 * kDepthRun && layouts.contiguous_rows && unit == 1 &&
         sliding.stride == columns.stride;
}

Choice Planner::depthwise() const {
  const StripCost strip(*this, false);
  const Index together = machine.lanes / std::max(in_channels, out_channels);
  const double products =
      double(ceil_div(groups, together) * images * rows.outputs) * strip.outputs * strip.cycles;
  const double inputs = double(rows.stride * columns.stride) * vectors(groups * in_channels);
  const double moves = double(pixels()) * kStage *
                       (layouts.planar_x * inputs + layouts.planar_y * vectors(groups * out_channels));
  return {Method::kDepthwise, products + moves + packing_cycles(*this) + kTask, 1, true};
}

Choice Planner::depthwise_planar() const {
  constexpr double kEdges = 0.17;  // vectors whose time the ends of a row take
  const StripCost strip(*this, true);
  const double plane = (vectors(columns.outputs) + kEdges) * strip.outputs * strip.cycles +
                       gradient * double(taps() * in_channels) * kStore;
  return {Method::kDepthwisePlanar,
          double(images * groups * out_channels) * plane + packing_cycles(*this) + kTask, 1, true};
}

void Planner::cut_depthwise(Plan& plan) const {
  if (plan.method == Method::kDepthwise) {
    // Taking a few channels at a time pays if a window would not stay in the first-level cache: because it is
    // large, or because its pixels fall into two sets at most while a vector uses only part of a line.
    const Index pixel_bytes = groups * in_channels * machine.element_bytes;
    plan.pixelwise = goes_pixelwise(*this);
    const bool crowded = !plan.pixelwise && !machine.has_line_vectors() && pixel_bytes % 2048 == 0 &&
                         rows.taps > 1 && taps() > 2 * cells_an_output();
    const bool by_planes =
        layouts.planar_x || layouts.planar_y || (!plan.pixelwise && taps() > 64 * cells_an_output());
    const Index plane_vectors = by_planes ? 1 : crowded ? 8 * machine.line() / machine.lanes : kWholePixels;
    plan.staged = by_planes || crowded || unit > 1;
    cut_channelwise(plan, *this, plane_vectors, 2, block_multiple(plan), machine);
  } else {
    cut_planewise(plan, *this, kStrip * Sliding(*this, true, machine).spacing);
  }
  plan.shared_bytes =
      taps() * in_channels * (groups * out_channels + 3 * machine.line()) * machine.element_bytes;
  if (gradient) choose_parts(plan, kPart / 3 + 10 * double(weights()));
  const Index others = gradient ? plan.parts : plan.blocks.count();
  spread(plan, plan.groups, others);
  plan.out.unit = 1;
  if (plan.method == Method::kDepthwisePlanar && plan.groups.largest() == 1) spread(plan, plan.out, others);
}

}  // namespace convolt
