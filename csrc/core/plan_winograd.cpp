// Costs and cuts of Winograd's method.
//
// Forward, `shared` filters are transformed once and read by all tasks; otherwise each task transforms them
// chunk by chunk, which keeps their large form out of memory. In the weight gradient, `shared` means that the
// products of many small blocks build up in the transformed domain before they are transformed back.
#include <cmath>

#include "core/planner.h"

namespace convolt {
namespace {

// The variance of the rounding noise that a pair of schemes may have over a direct sum's. In float32 that
// makes a largest error of about 5e-6 of the largest result.
constexpr double kNoiseBudget = 25 * 25;

// Tiles a block, enough to pay for fetching or for transforming the filters; a gradient takes half as many
// again. Such blocks stream from the last-level cache at little loss.
constexpr Index kSharedTiles = 44, kOwnTiles = 100;

constexpr Index kMostTerms = 4096;

// For each vector of a term or a plane:
constexpr double kExpand = 5.3;       // transforming filters
constexpr double kTransformIn = 9.1;  // transforming inputs, and fetching them again
constexpr double kSpill = 10;         // fetching them from the last-level cache
constexpr double kShare = 35;         // writing filters that another core reads, and has read before
constexpr double kTransformOut = 4;   // transforming sums

constexpr double kCall = 160;         // starting one product, whose first loads miss
constexpr double kTile = 56;          // starting one transform
constexpr double kGroup = 4000;       // setting up a task for one group
constexpr double kPlanning = 22'000;  // choosing the schemes, while the other threads wait

// Calls `body(tiling)` for the schemes that cover a phase's taps in the fewest pieces, or in one more.
template <class Body>
void for_each_tiling(const Axis& axis, Body body) {
  const Index taps = ceil_div(axis.taps, axis.stride), fewest = ceil_div(taps, kMaxSchemeTaps);
  const Index longer = ceil_div(taps, fewest),
              shorter = taps > 3 ? std::max<Index>(ceil_div(taps, fewest + 1), 3) : longer;
  for (const Scheme& scheme : kSchemes) {
    if (scheme.taps == longer || scheme.taps == shorter) body(Tiling(axis, scheme));
  }
}

struct Tiled : Planner {
  Plan& plan;

  Index tiles() const { return plan.tiles(outputs()); }
  double terms() const { return double(plan.terms()); }
  double filter_terms() const { return double(plan.filter_terms()); }
  double filter_vectors() const { return double(in_channels) * vectors(out_channels); }
  double filter_bytes() const {
    return filter_vectors() * filter_terms() * double(machine.lanes * machine.element_bytes);
  }
  Index own_filter_bytes(Index chunk) const {
    return plan.filter_terms() * std::min(chunk, in_channels) * panel() * machine.element_bytes;
  }
  Index tile_elements(Index channels) const {
    const Index kept = out_channels > machine.panel ? channels : std::min(channels, kWinogradChunk);
    return plan.terms() * round_up(kept, machine.lanes) + plan.planes() * panel();
  }

  Index block_tiles() const {
    const Index wanted = (plan.shared ? kSharedTiles : kOwnTiles) * (gradient ? 3 : 2) / 2;
    const Index channels = gradient ? std::min<Index>(in_channels, 256) : in_channels;
    const Index slabs = rows.stride * columns.stride * (kWinogradChunk + (gradient ? 0 : channels));
    const Index pixels = Index(outputs_a_tile()) * (slabs + panel());
    return std::min(wanted, machine.fitting(kTaskBytes * 3 / 4, tile_elements(channels) + pixels));
  }
  double blocks() const { return double(std::max(ceil_div(tiles(), block_tiles()), fewest_blocks())); }

  double outputs_a_tile() const { return plan.rows.scheme->outputs * plan.columns.scheme->outputs; }

  double input_cycles() const {
    const double calls =
        double(plan.rows.pieces * plan.columns.pieces * ceil_div(in_channels, kWinogradChunk));
    const double cells = outputs_a_tile() * double(rows.stride * columns.stride);
    // A block spills more and more as it grows from once to four times the second-level cache.
    const Index bytes = std::min(tiles(), block_tiles()) * tile_elements(in_channels) * machine.element_bytes;
    const double spilled = std::clamp((double(bytes) / double(l2_cache_bytes()) - 1) / 3, 0.0, 1.0);
    return vectors(in_channels) * (terms() * (kTransformIn + spilled * kSpill) + cells * kStage) +
           cells * cold_inputs() + calls * kTile;
  }

  double output_cycles() const {
    // Short sums leave no time to fetch the memory of large results.
    const bool waits =
        in_channels <= 32 && pixels() * out_channels > machine.fitting(8 * l2_cache_bytes(), 1);
    const double output = kStore + (waits ? kFromMemory : kFromShared) + layouts.planar_y * kTranspose;
    return vectors(out_channels) * (double(plan.planes()) * kTransformOut + outputs_a_tile() * output) +
           kTile;
  }

  double filter_cycles() const {
    const bool each_call = packing == Packing::kEachCall;
    const double transform = filter_terms() * kExpand + double(taps()) * (each_call ? pack() : kStage);
    if (gradient)
      return filter_vectors() *
             (blocks() * terms() + (plan.shared ? std::min(blocks(), 2.0) : blocks()) * transform);
    // Fetching mostly hides behind the multiplications, if there are enough of them.
    const auto fetch = [&](double cycles) {
      return std::max(0.1 * cycles, cycles - double(tiles()) / blocks() * kMultiply);
    };
    const double bytes = double(groups) * filter_bytes();
    const double cold = packing == Packing::kAheadCompact || bytes > kSharedBytes ? fetch(kFromMemory) : 0;
    if (!plan.shared) {
      const bool spills = own_filter_bytes(kWinogradChunk) > l2_cache_bytes();
      return filter_vectors() *
             (blocks() * (transform + spills * filter_terms() * kSpill) + cold * double(taps()));
    }
    const Index allowed = std::min(kSpareBytes + 7 * weights() * machine.element_bytes, kSharedBytes);
    if (bytes > double(each_call ? allowed : 4 * kSharedBytes)) return INFINITY;
    const bool cached = bytes <= double(l2_cache_bytes() / 2);
    const double writing = each_call ? transform + filter_terms() * kShare : 0;
    return filter_vectors() *
           (writing + filter_terms() * (cold + (cached ? 0 : blocks() * fetch(kFromShared))));
  }

  double cycles() const {
    const double products =
        terms() * (double(in_channels) * multiply(in_channels, true) + vectors(out_channels));
    const double calls = blocks() * terms() * std::ceil(filter_vectors() / 256);
    return double(groups) * (double(tiles()) * (products + input_cycles() + output_cycles()) +
                             filter_cycles() + calls * kCall + kGroup) +
           (packing == Packing::kEachCall) * kPlanning;
  }

  // Chooses the schedule for the plan's schemes.
  void cost() const {
    // The sums may take four times the second-level cache in float32, and twice that in float64.
    plan.shared = gradient && tiles() > 3 * kOwnTiles &&
                  filter_bytes() <= double(machine.element_bytes * l2_cache_bytes());
    plan.cycles = cycles();
    if (gradient) return;
    plan.shared = true;
    const double shared = cycles();
    plan.shared = shared < plan.cycles;
    plan.cycles = std::min(plan.cycles, shared);
  }

  // Cuts blocks of block_tiles(), or smaller ones until `bytes()` of scratch for them are within bounds.
  template <class Bytes>
  void cut_blocks(Index workers, Bytes bytes) const {
    const Index down = std::lcm(plan.rows.tiles().unit(), unit),
                across = std::lcm(plan.columns.tiles().unit(), unit);
    const Index tiles_a_unit = down / plan.rows.scheme->outputs * (across / plan.columns.scheme->outputs);
    for (Index units = block_tiles() / tiles_a_unit;; units = units * 3 / 4) {
      plan.blocks = {images, {rows.outputs, down}, {columns.outputs, across}, units, 1, workers};
      plan.task_bytes = bytes();
      if (units <= 1 || plan.task_bytes <= kTaskBytes - kSpareBytes) return;
    }
  }

  Index task_bytes(Index channels, Index filter_chunks) const {
    const Block block = plan.blocks.largest();
    const Index chunk = std::min(plan.chunk, round_up(channels, machine.lanes));
    const Index transformed = (plan.tiles(block) + 2) * tile_elements(round_up(channels, chunk));
    const Index filters = (plan.filter_terms() * filter_chunks + taps()) * (chunk * panel() + machine.line());
    return (transformed + filters + plan.tile_slab(*this, block).cells() * (chunk + 2) +
            block.pixels() * panel()) *
           machine.element_bytes;
  }
};

}  // namespace

bool Planner::winograd_applies() const {
  const auto fits = [](const Axis& axis) { return axis.stride == 1 || axis.dilation == 1; };
  return std::min(in_channels, out_channels) >= kFewestChannels && taps() > 1 && fits(rows) && fits(columns);
}

// The cheapest pair of schemes within the budget of noise, if its scratch is within bounds.
std::optional<Choice> Planner::winograd() const {
  const double spacing = double(rows.stride * rows.dilation) * double(columns.stride * columns.dilation);
  if (spacing > kMostTerms || taps() > kMostTerms) return {};
  Plan plan{{Method::kWinograd, INFINITY}};
  Choice best = plan;
  const auto noise = gradient ? &Scheme::gradient_noise : &Scheme::noise;
  for_each_tiling(rows, [&](const Tiling& down) {
    for_each_tiling(columns, [&](const Tiling& across) {
      if (down.scheme->*noise * across.scheme->*noise > kNoiseBudget ||
          down.points * across.points > kMostTerms)
        return;
      plan.rows = down;
      plan.columns = across;
      Tiled{*this, plan}.cost();
      if (plan.cycles < best.cycles) best = plan;
    });
  });
  if (std::isinf(best.cycles)) return {};
  const Index most = machine.fitting(kTaskBytes / 8, best.rows.points * best.columns.points * panel());
  for (best.chunk = kWinogradChunk; best.chunk > std::max(most, machine.lanes);) best.chunk /= 2;
  plan = cut(best, 1);
  if (gradient && plan.task_bytes > kTaskBytes - kSpareBytes) best.shared = false, plan = cut(best, 1);
  if (plan.task_bytes > kTaskBytes - kSpareBytes) return {};
  // Very large filters leave room only for smaller blocks, each of which transforms them again.
  if (const Tiled tiled{*this, plan}; !plan.shared && tiled.own_filter_bytes(plan.chunk) > kTaskBytes / 4) {
    const double again = tiled.filter_terms() * (kExpand + 2 * kFromShared) * double(plan.blocks.count());
    best.cycles +=
        double(groups) * tiled.filter_vectors() * (again - tiled.filter_terms() * kExpand * tiled.blocks());
  }
  return best;
}

void Planner::cut_winograd(Plan& plan) const {
  const Tiled tiled{*this, plan};
  // The guard's repairs take the direct method's scratch too.
  const auto bytes = [&] {
    return tiled.task_bytes(in_channels, plan.shared ? 0 : 1) + direct_bytes(plan, in_channels);
  };
  tiled.cut_blocks(groups > 1 ? 1 : plan.threads, bytes);
  // Threads that share a block each transform its inputs. Threads that share filters each fetch or transform
  // those, and wait for the one with the largest block.
  const double tiles = double(tiled.tiles()), most = double(plan.tiles(plan.blocks.largest()) * plan.threads);
  const double waiting = plan.blocks.count() == plan.threads ? plan.cycles * (most / tiles - 1) : 0;
  const double filters_again =
      tiled.filter_vectors() * tiled.filter_terms() * (plan.shared ? kMove : kFromShared);
  const bool even_panels = plan.out.units() % 2 == 0 || plan.out.units() > 8;
  if (even_panels && tiles * tiled.input_cycles() < filters_again + waiting) tiled.cut_blocks(1, bytes);
  spread(plan, plan.out, plan.blocks.count());
  plan.shared_bytes = plan.shared ? groups * Index(tiled.filter_bytes()) : 0;
}

void Planner::cut_winograd_grad(Plan& plan) const {
  constexpr Index kTilesAPart = 96;
  const Tiled tiled{*this, plan};
  plan.round = plan.shared ? kRound / 2 : 1;
  plan.in.unit = std::min(plan.chunk, 2 * machine.lanes);
  const Index tiles = std::min(tiled.tiles(), tiled.block_tiles());
  const Index held = machine.fitting(kTaskBytes * 2 / 3, plan.terms() * (tiles + 2));
  plan.in.parts = ceil_div(plan.in.units(), std::max<Index>(held / plan.in.unit, 1));
  tiled.cut_blocks(tiled.tiles() > tiles ? 2 : 1, [&] {
    const Index in = std::min(plan.in.largest(), in_channels);
    return tiled.task_bytes(in, plan.shared ? ceil_div(in, plan.chunk) * plan.out.units() : 1);
  });
  choose_parts(plan, plan.cycles / double(tiled.tiles()) * kTilesAPart);
  // Tasks that split one kind of channels each transform all of the other kind.
  const bool by_inputs = tiled.input_cycles() > tiled.output_cycles();
  spread(plan, by_inputs ? plan.in : plan.out, plan.parts);
  spread(plan, by_inputs ? plan.out : plan.in, plan.parts);
}

}  // namespace convolt
