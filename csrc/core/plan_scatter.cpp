// The cost and the cut of the scatter method.
#include <cmath>

#include "core/planner.h"

namespace convolt {
namespace {

// The pixels that are multiplied at a time.
Index scattered_pixels(const Planner& p) {
  const Index cached = p.machine.fitting(l2_cache_bytes() / 4, p.in_channels);
  return std::clamp(cached, 4 * p.machine.panel, 8 * p.machine.panel);
}

}  // namespace

// Its sums over the taps are single chains, and a task holds whole windows and, unless it reads them in
// place, all channels of some pixels.
bool Planner::scatters(bool by_channels) const {
  const double window = double(rows.reach({0, 1}).count) * double(columns.reach({0, 1}).count);
  const bool few_filters = !layouts.planar_x && out_channels * taps() <= 32;
  const bool few_pixels = layouts.adjacent_filters && images * rows.inputs * columns.inputs <= machine.panel;
  const bool in_place = by_channels && !layouts.planar_x && layouts.adjacent_filters;
  if (by_channels && !few_filters && !few_pixels) return false;
  return !gradient && unit == 1 && rows.stride == 1 && columns.stride == 1 && in_channels > 1 &&
         taps() <= 16 * kDepthRun && window <= 16384 &&
         in_channels <= (in_place ? kDepthRun * kDotRun * machine.lanes : 4096);
}

Choice Planner::scatter(bool by_channels) const {
  constexpr double kDot = 0.71;       // a multiply-add whose two factors are vectors
  constexpr double kShift = 3.8;      // adding a vector of products to the sums
  constexpr double kRow = 12;         // starting a row of that
  constexpr double kShiftedTap = 19;  // starting a tap of that
  constexpr double kFar = 9.7;        // a vector's worth of many weights that are not read in order
  constexpr double kApart = 60;   // a vector of large channels-last results, whose pixels several tasks write
  constexpr double kWaste = 1.2;  // for tiles at the ends, and loads that miss
  const Block reach = inputs_of(outputs());
  const double all_taps = double(out_channels * taps()), inputs = double(reach.pixels()),
               depth = double(in_channels);
  const double pieces = std::ceil(inputs / double(scattered_pixels(*this))),
               run = vectors(reach.pixels()) + pieces / 2 - 0.25;
  const double fetch = many_weights() && !layouts.planar_filters ? pieces * kFar / double(machine.lanes) : 0;
  const double moved =
      layouts.planar_x ? double(images * round_up(reach.pixels() / images, machine.lanes)) : inputs;
  const double products =
      by_channels ? inputs * (vectors(in_channels) * std::max(all_taps * kDot, kStage / 2) +
                              all_taps * kStore * std::ceil(vectors(in_channels) / kDotRun) + kDotTile) +
                        all_taps * vectors(in_channels) * kMove / 2
                  : all_taps * (depth + 1) * (run * kMultiply * kWaste + fetch) +
                        moved * (staging(in_channels, layouts.planar_x, true) + cold_inputs()) +
                        pieces * depth * kMove;
  const double shifts =
      all_taps * (double(images * reach.rows.count) * (vectors(reach.columns.count) * kShift + kRow) +
                  pieces * kShiftedTap);
  const bool apart = !layouts.planar_y && out_channels > 2 * machine.line() &&
                     pixels() * out_channels > machine.fitting(4 * l2_cache_bytes(), 1);
  const double moves =
      double(pixels()) * (staging(out_channels, layouts.planar_y, true) +
                          apart * vectors(out_channels) * kApart + 1.5 * staging(out_channels, true, true));
  return {.method = Method::kScatter,
          .cycles = double(groups) * (products + shifts + moves + kTask) +
                    (pads(outputs()) ? vectors(weights()) * kCheck : 0),
          .by_channels = by_channels};
}

void Planner::cut_scatter(Plan& plan) const {
  plan.pixels_at_once = scattered_pixels(*this);
  const Index inputs = std::max<Index>(inputs_of(outputs()).pixels() / images, 1);
  const Index at_once = std::min(plan.pixels_at_once, inputs * images);
  const Index height = rows.reach({0, 1}).count, window = height * columns.reach({0, 1}).count;
  const Index sums = machine.fitting(l2_cache_bytes() / 4, 1);

  // A block has enough images for one product. A large image is cut, but so that few inputs are read twice.
  const Index wanted = rows.outputs * columns.outputs * std::clamp<Index>(at_once / inputs, 1, images);
  const Index allowed = inputs * images <= at_once
                            ? 16 * sums
                            : std::max(sums / std::min<Index>(out_channels, 16), 64 * window);
  const Index min_rows = 8 * height;
  // Threads share the filters if the pixels are few, or do not part evenly.
  const bool enough = inputs * images >= 8 * machine.panel || out_channels == 1;
  const bool even = images % plan.threads == 0 || rows.outputs >= min_rows || images * out_channels == 1;
  plan.blocks = {images,
                 {rows.outputs},
                 {columns.outputs},
                 std::min(wanted, allowed),
                 min_rows,
                 groups == 1 && enough && even ? plan.threads : 1};

  const Index block = plan.blocks.largest().pixels();
  plan.out.unit = 1;
  const Index products = taps() * (plan.by_channels ? at_once + machine.line() : 1);  // of a filter
  plan.out.parts = ceil_div(out_channels, std::max<Index>(std::min(2 * sums / block, sums / products), 1));
  spread(plan, plan.out, plan.blocks.count());
  const Index held = plan.out.largest(), margin = 2 * machine.line();
  const Index inputs_held = plan.by_channels && !layouts.planar_x ? 0 : in_channels;
  const Index planes =
      held * (block + margin) +
      (inputs_held + (plan.by_channels ? held * taps() : kScatteredTaps)) * (at_once + 2 * margin);
  const Index filters = plan.by_channels && !layouts.adjacent_filters ? held * taps() * in_channels : 0,
              list = held * taps() * 4;
  plan.task_bytes = (planes + filters) * machine.element_bytes + list * Index(sizeof(Index));
}

}  // namespace convolt
