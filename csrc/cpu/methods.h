// The convolution methods. Each has a task of the forward pass and a round of the weight gradient.
#pragma once

#include "cpu/gradient.h"
#include "cpu/staging.h"

namespace convolt::CONVOLT_TARGET {

struct ConvTask {
  const Conv<T>& conv;
  const Plan& plan;
  const T* packed;  // null if the task is to pack its own filters
  Block block;
  Channels channels;
  Index number;  // of the block

  // The block that this thread is likely to take next. It is empty after the last.
  Block next() const { return number + 1 < plan.blocks.count() ? plan.blocks[number + 1] : Block{}; }
};

using GradientRound = GradientSum::Round;

// The filters of one panel of output channels and one chunk of input channels.
struct FilterChunk {
  Index group;
  Range out, in;

  Index width() const { return round_up(out.count, kLanes); }
};

// Filters for the micro-kernel are packed
// [group][panel][chunk][row][width], with `rows` rows an input channel.
inline Index packed_offset(const ConvShape& shape, const FilterChunk& chunk, Index rows) {
  const Index panel = chunk.group * round_up(shape.out_channels, kLanes) + chunk.out.first;
  return (panel * shape.in_channels + chunk.in.first * chunk.width()) * rows;
}

// In the Winograd domain each term of a chunk ends in a spare cache line, so
// that terms fall into different sets.
inline Index transformed_offset(const ConvShape& shape, const Plan& plan, const FilterChunk& chunk) {
  const Index panel = chunk.group * ceil_div(shape.out_channels, kPanel) + chunk.out.first / kPanel;
  const Index number = panel * ceil_div(shape.in_channels, plan.chunk) + chunk.in.first / plan.chunk;
  return packed_offset(shape, chunk, plan.filter_terms()) + number * plan.filter_terms() * kLine;
}

// A task that packs its own filters may find them in memory, not in cache. While it multiplies by `chunk`, it
// fetches a like share of the next panel's, if those lie in one piece.
inline Upcoming next_filters(const Conv<T>& conv, const FilterChunk& chunk) {
  const View<const T> all = conv.filters.group(chunk.group);
  const Index count = std::min(kPanel, conv.out_channels - chunk.out.end()) * conv.taps();
  if (all.stride[kN] != conv.in_channels * conv.taps()) return {};
  return {all.at(chunk.out.end(), 0) + chunk.in.first * count, chunk.in.count * count};
}

// Short sums leave the micro-kernel waiting for the memory of large results, unless it fetches that ahead.
inline bool waits_for_stores(const Conv<T>& conv) {
  return conv.taps() * conv.in_channels <= 64 && outgrows_caches(2 * conv.y.count() * sizeof(T));
}

// Whether whole pixels come from memory in their order, several to a page.
inline bool streams_pixels(const Conv<T>& conv) {
  return conv.groups == 1 && conv.in_channels <= kDepthRun && conv.x.channels_adjacent() &&
         outgrows_caches(conv.x.count() * sizeof(T));
}

// Writes a chunk tap-major, with zeros in the spare lanes.
void pack_chunk(const Filters<const T>& filters, const FilterChunk& chunk, T* to, Index gap = 0);

// A vector may start at any group, and an odd number of lines keeps the taps in different cache sets.
inline Index depthwise_pitch(const ConvShape& shape) {
  return kMachine.odd_lines(shape.groups * shape.out_channels + kLanes - 1);
}

void pack_depthwise(const ConvShape& shape, const Filters<const T>& filters, T* to);
void pack_row_pairs(const ConvShape& shape, const Filters<const T>& filters, T* to);

// Writes a chunk in the Winograd domain, [term][channel][width].
void transform_chunk(const Plan& plan, const Filters<const T>& filters, const FilterChunk& chunk, T* to);

// Some channels of a block's output gradients, in whole vectors. Making it adds them to the bias gradient.
struct GradPanel : ChannelsLast {
  GradPanel(const GradientRound& round, const Block& block, Range channels)
      : ChannelsLast(block.shape(channels.count)) {
    zero_spare_lanes(view.data, block.pixels(), channels.count);
    copy(block.of(round.sum.problem.grad_y, channels), view);
    round.add_bias(view, channels.first);
  }
};

// One group's inputs of a block, ready for the direct method.
class DirectBlock {
 public:
  enum Reading {
    kPadded,   // from a copy if the block's windows hold padding
    kTrimmed,  // without the padding
    kCopied,
  };

  DirectBlock(const ConvShape& shape, const View<const T>& x, const Block& block, Index chunk,
              Reading reading = kPadded);

  // Computes a panel of outputs for all pixels, or for the `count` pixels whose numbers `only` lists.
  void forward(const Conv<T>& conv, Index group, Range panel, const T* packed, const View<T>& results,
               const Index* only = nullptr, Index count = 0) const;

  const T* data;
  Offsets pixels, steps;  // steps go [chunk][tap][channel]
  Upcoming later;         // the next block's inputs, to fetch during the first panel

 private:
  const Block block_;
  Shape stride_of_outputs_;
  const Slab slab_;
  const Index chunk_;
  const bool trims_, in_place_, planar_;
  const Index stride_;  // of the slab's planes, or of its pixels
  Scratch<T> copy_;
  Scratch<Index> tables_;
};

// Some methods take one group at a time.
void direct_group(const ConvTask& task, Index group);
void planar_task(const ConvTask& task);
void depthwise_task(const ConvTask& task);
void pixelwise_task(const ConvTask& task);
void depthwise_planar_task(const ConvTask& task);
void winograd_group(const ConvTask& task, Index group);
void scatter_group(const ConvTask& task, Index group);
void dots_group(const ConvTask& task, Index group);
void row_pairs_group(const ConvTask& task, Index group);

void direct_round(const GradientRound& round, Index group);
void planar_round(const GradientRound& round);
void depthwise_round(const GradientRound& round);
void depthwise_planar_round(const GradientRound& round);
void winograd_round(const GradientRound& round, Index group);

}  // namespace convolt::CONVOLT_TARGET
