// The cost and the cut of the method that computes two rows of a first layer at a time.
#include "core/planner.h"
#include "core/row_pairs.h"

namespace convolt {

// Single taps take the most: a term for each of the two rows.
Index row_filter_size(const ConvShape& shape, const Machine& machine) {
  return 2 * shape.taps() * shape.in_channels * machine.odd_lines(shape.out_channels) + machine.line();
}

// An output is one chain of sums, which must not be long. A task may have to pack all the filters again.
bool Planner::pairs_rows() const {
  return !gradient && in_channels < kFewestChannels && out_channels >= 4 && out_channels <= 256 &&
         rows.taps > rows.stride && columns.taps >= columns.stride && rows.dilation * columns.dilation == 1 &&
         taps() * in_channels <= 2 * kDepthRun;
}

// The constants are fitted to the ratio of its times to those of the other methods, on an Intel Skylake with
// AVX-512 and with AVX2.
Choice Planner::row_pairs(bool by_channels) const {
  constexpr double kProduct = 0.6;  // a multiply-add
  constexpr double kJoin = 4;       // joining and storing the sums of a vector
  constexpr double kSpot = 14;      // listing a spot; each few filters take as long to start on a vector
  constexpr double kRow = 5;        // copying a vector of inputs, for each cell of the stride
  constexpr double kPixel = 2.6;    // picking the channels out of a pixel
  constexpr double kWeight = 15;    // packing a vector of filters
  constexpr double kSetUp = 5700;   // a group
  const RowTermCounts terms(rows);
  const double pairs = double(images * ceil_div(rows.outputs, 2)),
               steps = double(terms.all * columns.taps * in_channels);
  const double filters = by_channels ? vectors(out_channels) : double(out_channels);
  const double spot =
      filters * (steps * kProduct + kJoin) + kSpot * (1 + (by_channels ? 0 : std::ceil(filters / 6)));
  const double sums = pairs * spot * (by_channels ? double(columns.outputs) : vectors(columns.outputs));

  const Index width = columns.reach({0, columns.outputs}).count;
  const double row = vectors(width) * double(in_channels);
  const bool picks = !layouts.planar_x && (!by_channels || groups > 1);
  const double copy = row * kRow * double(by_channels ? 1 : columns.stride) + picks * double(width) * kPixel;
  const double inputs = double(images * rows.reach({0, rows.outputs}).count) * copy +
                        pairs * double(terms.mixed) * row * kStage;
  const double move = by_channels == layouts.planar_y ? kTranspose : kStage;
  const double results = writes_row_pairs(by_channels) ? 0 : double(pixels()) * vectors(out_channels) * move;
  const double weights = packing == Packing::kEachCall ? steps * vectors(out_channels) * kWeight : 0;
  return {.method = Method::kRowPairs,
          .cycles = double(groups) * (sums + inputs + results + weights + kSetUp),
          .shared = true,
          .by_channels = by_channels};
}

// Whether the kernels' whole vectors fit the results where they lie.
bool Planner::writes_row_pairs(bool by_channels) const {
  return by_channels ? !layouts.planar_y && out_channels % machine.lanes == 0
                     : layouts.planar_y && columns.outputs >= machine.lanes;
}

// Each block decides whether it mixes rows, so blocks must not follow the threads.
void Planner::cut_row_pairs(Plan& plan) const {
  constexpr double kBlockCycles = 150'000;  // enough to pay for setting up
  constexpr double kManyBlocks = 256;
  const Index spot = 3 * sizeof(Index) / machine.element_bytes, results = 2 * padded_outputs();
  const Index mixed = RowTermCounts(rows).mixed;
  const bool staged = unit > 1 || !writes_row_pairs(plan.by_channels);
  const Index cached = (2 * rows.stride + mixed) * columns.stride * in_channels + staged * results + spot;
  const double fewest = std::clamp(plan.cycles / double(groups) / kBlockCycles, 1.0, kManyBlocks);
  const Index across = plan.by_channels ? unit : machine.lanes;
  const double all = double(images * ceil_div(rows.outputs, 2) * round_up(columns.outputs, across));
  const Index pairs = std::min({machine.fitting(l2_cache_bytes() / 4, cached),
                                machine.fitting(kTaskBytes / 4, results), Index(all / fewest)});
  Index inputs;
  for (Index units = pairs / across;; units /= 2) {
    plan.blocks = {images, {rows.outputs, 2}, {columns.outputs, across}, units, 2, 2};
    const Slab slab = Slab::of_row_pairs(rows, columns, plan.blocks.largest(), plan.by_channels);
    const auto plane = [&](Index cells) { return machine.odd_lines(cells + machine.lanes); };
    inputs = in_channels * (plane(slab.cells()) + mixed * plane(slab.row_tap_span()));
    if (units <= 1 || inputs <= machine.fitting(kTaskBytes / 4, 1)) break;
  }
  spread(plan, plan.out, plan.blocks.count());
  const Index filters = row_filter_size(*this, machine) + taps() * in_channels * (padded_outputs() + spot);
  plan.task_bytes =
      (inputs + filters + plan.blocks.largest().pixels() / 2 * (results + spot)) * machine.element_bytes;
  plan.shared_bytes = groups * row_filter_size(*this, machine) * machine.element_bytes;
}

}  // namespace convolt
