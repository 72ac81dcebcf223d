// The cost model. Costs are in cycles of one core that starts two vector multiply-adds a cycle. Most are
// fitted to the times of all methods on thousands of random problems on an AMD Zen 5, so they include the
// usual misses of its caches. `benchmarks/sweep.py --algorithms` checks the choices.
#pragma once

#include <cmath>
#include <optional>

#include "core/plan.h"
#include "core/threads.h"

namespace convolt {

constexpr double kMultiply = 0.5;  // a vector multiply-add
// For each vector:
constexpr double kStage = 6.4;      // a copy between an array and a slab
constexpr double kTranspose = 9.1;  // the same with a change of layout
constexpr double kPick = 1.3;   // the same for each of a few channels, which are picked out of their pixels
constexpr double kPack = 8.6;   // packing filters, which are seldom in cache
constexpr double kStore = 4.9;  // storing a sum
constexpr double kMove = 2.2;   // from one cache level to another
constexpr double kFromShared = 4.7;  // from the last-level cache
constexpr double kCheck = 2.4;       // seeing that weights are finite
constexpr double kFromMemory = 13;

constexpr double kDotTile = 12;   // starting a register tile of dot products, for each of its rows
constexpr double kTask = 1400;    // setting up a task for one group
constexpr double kPart = 40'000;  // the least work worth a partial sum of a weight gradient

constexpr Index kTaskBytes = 16 << 20;    // the promised bound on a thread's scratch
constexpr Index kSpareBytes = 2 << 20;    // the part of that which is left for what the tasks share
constexpr Index kSharedBytes = 12 << 20;  // packed filters that the last-level cache will still hold
constexpr Index kNarrow = 6;              // the width up to which a channels-last image is turned on its side
constexpr Index kRound = 32;              // blocks whose gradients add up one after another

// The outputs of an axis whose windows hold padding, and the bands of them that have the same live taps.
struct Edges {
  double outputs, bands;

  explicit Edges(const Axis& axis) {
    const Index starts = std::max<Index>(axis.inputs - axis.reach({0, 1}).count + 1, 0);
    outputs = double(axis.outputs - inside(axis.source(0), axis.stride, axis.outputs, starts).count);
    bands = std::ceil(outputs * std::min(double(axis.stride) / double(axis.dilation), 1.0));
  }
};

struct Planner : ConvShape {
  Layouts layouts;
  const Machine& machine;
  bool gradient = false;  // of the weights
  Packing packing = Packing::kEachCall;
  Index unit = 1;  // block sides are multiples of this: 2 if the results are pooled

  // Each method has a cost (plan_*.cpp) and a way to be cut.
  Choice direct(bool trims) const;
  Choice planar(bool unfolded) const;
  Choice scatter(bool by_channels) const;
  Choice dots() const;
  Choice row_pairs(bool by_channels) const;
  Choice depthwise() const;
  Choice depthwise_planar() const;
  std::optional<Choice> winograd() const;

  void cut_direct(Plan& plan) const;
  void cut_direct_grad(Plan& plan) const;
  void cut_planar(Plan& plan) const;
  void cut_scatter(Plan& plan) const;
  void cut_dots(Plan& plan) const;
  void cut_row_pairs(Plan& plan) const;
  void cut_depthwise(Plan& plan) const;
  void cut_winograd(Plan& plan) const;
  void cut_winograd_grad(Plan& plan) const;

  Plan cut(const Choice& choice, int threads) const;
  Plan cut(const Choice& choice) const { return cut(choice, threads_for(choice.cycles)); }
  Plan compare(Algorithm algorithm) const;

  // The same, but each thread remembers its recent plans.
  Plan choose(Algorithm algorithm) const;

  // Whether a choice for this shape also works with these layouts and this unit.
  bool suits(const Choice& choice) const;

  bool winograd_applies() const;
  bool can_trim() const;
  bool streams_filters() const;
  bool scatters(bool by_channels) const;
  bool takes_dots() const;
  bool pairs_rows() const;
  bool writes_row_pairs(bool by_channels) const;
  bool is_depthwise() const;
  bool slides_down() const;
  Index direct_bytes(const Plan& plan, Index channels) const;

  // Enough partial sums for many threads, each long enough to be worth
  // adding up, all within the scratch bound.
  void choose_parts(Plan& plan, double cycles_a_part) const;

  double vectors(Index count) const { return double(ceil_div(count, machine.lanes)); }
  Index padded_outputs() const { return round_up(out_channels, machine.lanes); }
  Index panel() const { return std::min(machine.panel, padded_outputs()); }
  Index cells_an_output() const {
    return std::min(rows.stride, rows.taps) * std::min(columns.stride, columns.taps);
  }

  // The rows that a block should keep together. A few may be a narrow image on its side, and share cache
  // lines.
  Index rows_together() const { return rows.outputs <= kNarrow ? rows.outputs : 1; }

  // A multiply-add for each vector of output channels. A tile of one vector loads as often as it multiplies,
  // unless it is the only one and takes `adjacent` steps, or rows of a gradient, in pairs.
  double multiply(Index depth, bool adjacent) const {
    constexpr double kLone = 0.51;
    constexpr double kPaired = 1.2;
    constexpr double kPairedHalf = 1;
    if (adjacent && (gradient ? in_channels % 2 == 0 && machine.takes_pairs(out_channels, pixels())
                              : machine.takes_pairs(out_channels, depth)))
      return (2 * out_channels > machine.lanes ? kPaired : kPairedHalf) * kMultiply;
    const bool lone = ceil_div(out_channels, machine.lanes) % (machine.panel / machine.lanes) == 1;
    return (vectors(out_channels) + lone * kLone) * kMultiply;
  }

  // The share of the inputs that come from memory, and what a copy of one pixel waits for that.
  double coldness() const {
    const double bytes =
        double(images * rows.inputs * columns.inputs) * double(groups * in_channels * machine.element_bytes);
    return std::min(bytes / double(16 * l2_cache_bytes()), 1.0);
  }
  double cold_inputs() const {
    constexpr double kColdInput = 4.2;
    return coldness() * double(in_channels) / double(machine.lanes) * kColdInput;
  }

  // Moving one pixel's channels between an array and a slab.
  double staging(Index channels, bool planar_array, bool planar_slab) const {
    if (planar_array != planar_slab && channels > 1)
      return 2 * channels <= machine.lanes && planar_slab ? std::min(double(channels) * kPick, kTranspose)
                                                          : vectors(channels) * kTranspose;
    return (planar_slab ? double(channels) / double(machine.lanes) : vectors(channels)) * kStage;
  }

  // Whether the filters of a group outgrow the second-level cache.
  bool many_weights() const { return weights() / groups > machine.fitting(l2_cache_bytes(), 1); }

  // Packing a vector of filters, or writing one of their gradient.
  double pack() const {
    constexpr double kFar = 2;      // the factor for many weights
    constexpr double kSquare = 86;  // a transposition, however few taps it holds
    if (gradient && layouts.adjacent_outputs) return kMove;
    const double sparse = layouts.filter_run ? kSquare / double(std::max<Index>(layouts.filter_run, 2)) : 0;
    return std::max(kPack, sparse) * (many_weights() ? kFar : 1);
  }

  // Threads that do not share out a single panel of filters each take a block, and prepare all of them.
  Index fewest_blocks() const {
    return !gradient && groups == 1 && out_channels <= machine.panel && pixels() > 1 ? 2 : 1;
  }

  // What the number of blocks should be a multiple of. A gradient's must not follow the thread count.
  Index block_multiple(const Plan& plan) const { return gradient ? 1 + (plan.cycles > kPart) : plan.threads; }
};

}  // namespace convolt
