#include "cpu/strips.h"

namespace convolt::CONVOLT_TARGET {
namespace {

// The axis counted from the first of these outputs, and from the first input that they read.
Axis local(const Axis& axis, Range outputs) {
  const Range cells = axis.real_reach(outputs);
  return {cells.count, outputs.count, axis.taps,
          axis.stride, axis.dilation, cells.first - axis.source(outputs.first)};
}

}  // namespace

Patch::Patch(const ConvShape& shape, const Block& block, const Shape& x, const Shape& y, Index pitch,
             bool down)
    : sliding(shape, down, kMachine),
      down_(down),
      along_(down ? local(shape.rows, block.rows) : local(shape.columns, block.columns)),
      across_(down ? local(shape.columns, block.columns) : local(shape.rows, block.rows)),
      channels_(shape.in_channels),
      channel_stride_(down ? x[kC] : 0),
      pitch_(pitch),
      weight_across_(down ? pitch : shape.columns.taps * pitch),
      input_along_(x[down ? kH : kW]),
      input_across_(x[down ? kW : kH]),
      output_along_(y[down ? kH : kW]),
      output_across_(y[down ? kW : kH]) {
  const Index apart = down ? kLanes : 1;
  steps = {sliding.step * input_along_, apart * across_.stride * input_across_,
           sliding.spacing * output_along_, apart * output_across_,
           down ? shape.columns.taps * pitch : pitch};
}

Line* Patch::list_lines(Index first, Index side, const Strips& strips, Line* next) const {
  const Index apart = down_ ? kLanes : 1;
  const Range live = across_.live_taps({side, strips.width});
  for (Index tap = 0, taps; tap < along_.taps; tap += taps) {
    taps = sliding.run(along_.taps - tap);
    const Range cells = inside(along_.source(first, tap), sliding.step,
                               (strips.count - 1) * sliding.stride + taps, along_.inputs);
    for (Index i = live.first; cells.count && i < live.end(); i++) {
      Line& line = *next++;
      line.offset = tap * along_.dilation * input_along_ + i * across_.dilation * input_across_;
      line.weight = tap * steps.weight + i * weight_across_;
      line.taps = int(taps);
      line.channel = 0;
      for (int strip = 0; strip < kStrips; strip++) {
        const Index place = across_.source(side + strip * apart, i);
        const bool real =
            strip * apart < strips.width && (down_ || std::size_t(place) < std::size_t(across_.inputs));
        line.real[strip] = real ? (1u << cells.end()) - (1u << cells.first) : 0;
        for (int half = 0; down_ && half < across_.stride; half++)
          line.lanes[strip][half] = Lanes::of(inside(place + half * kLanes, 1, kLanes, across_.inputs));
      }
      for (int c = 1; c < channels_; c++, next++) {
        *next = line;
        next->offset += c * channel_stride_;
        next->weight += c * along_.taps * across_.taps * pitch_;
        next->channel = c;
      }
    }
  }
  return next;
}

// Strips are listed row by row. With a spacing, they interleave.
Index Patch::list(Index skipped, Strips* strips, Line* lines) const {
  const Interleaving pieces{kStrip, sliding.spacing};
  const Index unit = pieces.unit(), width = kStrips * (down_ ? kLanes : 1);
  const Index alongs = pieces.count(along_.outputs), acrosses = ceil_div(across_.outputs, width);
  const Index columns = down_ ? acrosses : alongs, total = std::min(alongs * acrosses - skipped, kMostStrips);
  const Line* const full = lines + most_lines() - lines_of_one();
  Index count = 0;
  for (Index row = skipped / columns, column = skipped % columns; count < total && lines <= full; count++) {
    const Index number = down_ ? row : column, side = (down_ ? column : row) * width;
    const auto [first, outputs] = pieces.piece(number, along_.outputs);
    Strips& next = strips[count] = {
        along_.source(first) * input_along_ + across_.source(side) * input_across_,
        first * output_along_ + side * output_across_, outputs, std::min(width, across_.outputs - side)};
    // Neighbours that touch no edge of the axis on which they differ read alike.
    const bool like_along = next.count == kStrip && number && !along_.pads({first - unit, 2 * unit});
    const bool like_across = next.width == width && side && !across_.pads({side - width, 2 * width + down_});
    const Strips* model = nullptr;
    if (count >= columns && (down_ ? like_along : like_across)) model = &next - columns;
    if (count && (down_ ? like_across : like_along)) model = &next - 1;
    next.lines = model ? model->lines : lines;
    next.end = model ? model->end : lines = list_lines(first, side, next, lines);
    if (++column == columns) column = 0, row++;
  }
  return count;
}

}  // namespace convolt::CONVOLT_TARGET
