// Direct convolution with vectors along the output channels: a product whose left matrix is the image itself,
// read through one table of pixel offsets and one of tap offsets. The weight gradient swaps the two tables.
#include "cpu/methods.h"

namespace convolt::CONVOLT_TARGET {
namespace {

// Of a product whose steps go [row][column][channel], the part with some rows and columns of taps.
void multiply_taps(const Product& whole, Range rows, Range columns, Index all_columns, Index channels) {
  for_each_piece(rows, columns.count == all_columns ? rows.count : 1, [&](Range run) {
    Product part = whole;
    part.depth = run.count * columns.count * channels;
    skip_steps(part.a, (run.first * all_columns + columns.first) * channels);
    skip_steps(part.b, (run.first * all_columns + columns.first) * channels);
    if (run.first > rows.first) part.beta = 1;
    if (run.end() < rows.end()) part.column_bias = nullptr, part.relu = false;
    multiply_in_runs(part, kDepthRun);
  });
}

// A tile of a weight gradient reads the same channels of each pixel and image. Those may fall into so few
// sets of the second-level cache that they are gone before the next tile reads them again.
bool crowds_second_cache(const WeightGrad<T>& p, const Block& block) {
  constexpr Index kWays = 16, kCrowdingBytes = 16 << 10;
  const Index spacing = std::gcd(p.x.stride[kW] * Index(sizeof(T)), kCrowdingBytes);
  return (block.pixels() * spacing > l2_cache_bytes() && p.taps() * p.out_channels > 2 * kPanel) ||
         (block.images.count > kWays && p.taps() > 1 &&
          p.x.stride[kN] * Index(sizeof(T)) % kCrowdingBytes == 0);
}

}  // namespace

void pack_chunk(const Filters<const T>& filters, const FilterChunk& chunk, T* to, Index gap) {
  const View<const T> from = filters.group(chunk.group).slice(kN, chunk.out).slice(kC, chunk.in);
  const View<T> packed = tap_major(to, from.size, chunk.width(), gap);
  for (Index tap = 0; chunk.out.count < chunk.width() && tap < from.size[kH] * from.size[kW]; tap++)
    zero_spare_lanes(to + tap * packed.stride[kW], chunk.in.count, chunk.out.count);
  copy(from, packed);
}

DirectBlock::DirectBlock(const ConvShape& shape, const View<const T>& x, const Block& block, Index chunk,
                         Reading reading)
    : block_(block),
      slab_(Slab::plain(shape.rows, shape.columns, block)),
      chunk_(chunk),
      trims_(reading == kTrimmed),
      in_place_((x.channels_adjacent() || x.size[kC] <= 4) && reading != kCopied &&
                (trims_ || !shape.pads(block))),
      planar_(!x.channels_adjacent() && x.size[kC] <= kLanes / 2),
      stride_(planar_ ? kMachine.odd_lines(slab_.cells()) : kMachine.pitch(x.size[kC])),
      copy_(in_place_ ? 0 : stride_ * (planar_ ? x.size[kC] : slab_.cells())),
      tables_(block.pixels() + (shape.taps() > 1 ? shape.taps() * x.size[kC] : 0)) {
  const Index cell = planar_ ? 1 : stride_, channel = in_place_ ? x.stride[kC] : planar_ ? stride_ : 1;
  Shape stride{slab_.cell(1, 0, 0) * cell, channel, slab_.cell(0, 1, 0) * cell, slab_.cell(0, 0, 1) * cell};
  data = copy_;
  if (in_place_) {
    data = x.at(block.images.first, 0, shape.rows.source(block.rows.first),
                shape.columns.source(block.columns.first));
    stride = {x.stride[kN], channel, x.stride[kH] * shape.rows.stride, x.stride[kW] * shape.columns.stride};
  } else {
    (planar_ ? load_planes : load_pixels)(x, slab_, stride_, copy_);
  }
  stride_of_outputs_ = stride;
  pixels = pixel_offsets(block.shape(1), stride, tables_);
  steps = channel;
  if (shape.taps() == 1) return;
  Index* next = tables_ + block.pixels();
  steps = next;
  for_each_piece({0, x.size[kC]}, chunk, [&](Range in) {
    for (Index i = 0; i < shape.rows.taps; i++) {
      const Index row = in_place_ ? i * shape.rows.dilation * x.stride[kH] : slab_.row_tap(i) * cell;
      for (Index j = 0; j < shape.columns.taps; j++) {
        const Index tap =
            row + (in_place_ ? j * shape.columns.dilation * x.stride[kW] : slab_.column_tap(j) * cell);
        for (Index c = in.first; c < in.end(); c++) *next++ = tap + c * channel;
      }
    }
  });
}

void DirectBlock::forward(const Conv<T>& conv, Index group, Range panel, const T* packed,
                          const View<T>& results, const Index* only, Index count) const {
  const Index all = block_.pixels(), taps = conv.taps(), width = round_up(panel.count, kLanes);
  const Scratch<Index> tables(2 * all + count);
  const Scratch<T> own(packed ? 0 : chunk_ * taps * width);
  const Offsets outputs = pixel_offsets(results.size, results.stride, tables);
  Product whole{all, panel.count, 0, {data, pixels, steps}, {own, width}, {results.data, outputs}};
  whole.in_pairs = conv.out_channels <= kLanes && !planar_;
  if (conv.y.channels_adjacent() && !conv.epilogue.pool && waits_for_stores(conv))
    whole.c.ahead = 4 * kTileRows * results.stride[kW];
  if (only) {
    Index *from = tables + all, *to = from + all;
    for (Index i = 0; i < count; i++) {
      from[i] = pixels[only[i]];
      to[i] = outputs[only[i]];
    }
    whole.rows = count;
    whole.a.rows = from;
    whole.c.rows = to;
  }
  // Outputs near the top and the bottom leave out the rows of taps that read padding, and perhaps those near
  // the sides the columns.
  const bool by_rows = !only && (trims_ || (conv.skips_padding && conv.images * conv.columns.outputs >= 4));
  const auto bands = [](const Axis& axis, Range outputs, bool banded, auto body) {
    if (banded && axis.pads(outputs)) return axis.for_each_band(outputs, body);
    body(outputs, Range{0, axis.taps});
  };
  for_each_piece({0, conv.in_channels}, chunk_, [&](Range in) {
    const FilterChunk chunk{group, panel, in};
    if (packed) {
      whole.b.data = packed + packed_offset(conv, chunk, taps);
      whole.upcoming[0] = {whole.b.data + in.count * taps * width, in.count * taps * width};
    } else {
      pack_chunk(conv.filters, chunk, own);
      whole.upcoming[0] = next_filters(conv, chunk);
    }
    if (panel.first == 0) {
      // Pixels that are read where they lie, whole and one after another, are fetched two tiles ahead.
      const bool in_order =
          in_place_ && taps == 1 && !pixels.table && conv.groups == 1 && conv.in_channels <= kDepthRun;
      whole.upcoming[1] = in_order ? Upcoming{data + 2 * kTileRows * pixels.stride, in.count * all}
                                   : later.part(in, conv.in_channels);
    }
    whole.beta = in.first > 0;
    if (in.end() == conv.in_channels) {
      whole.column_bias = conv.bias ? conv.bias + group * conv.out_channels + panel.first : nullptr;
      whole.relu = early_relu(conv);
    }
    bands(conv.rows, block_.rows, by_rows, [&](Range rows, Range tap_rows) {
      bands(conv.columns, block_.columns, trims_, [&](Range columns, Range tap_columns) {
        Product band = whole;
        if (rows != block_.rows || columns != block_.columns) {
          const Shape size{block_.images.count, 1, rows.count, columns.count};
          const Index down = rows.first - block_.rows.first, across = columns.first - block_.columns.first;
          band.rows = size[kN] * size[kH] * size[kW];
          band.a.data += down * stride_of_outputs_[kH] + across * stride_of_outputs_[kW];
          band.a.rows = pixel_offsets(size, stride_of_outputs_, tables);
          band.c.data = results.at(0, 0, down, across);
          band.c.rows = pixel_offsets(size, results.stride, tables + all);
        }
        skip_steps(band.a, in.first * taps);
        multiply_taps(band, tap_rows.count ? tap_rows : Range{0, 1}, tap_columns, conv.columns.taps,
                      in.count);
      });
    });
  });
}

void direct_group(const ConvTask& task, Index group) {
  const Conv<T>& conv = task.conv;
  const Range in = piece(conv.x.size[kC], conv.in_channels, group);
  DirectBlock inputs(conv, conv.x.slice(kC, in), task.block, task.plan.chunk,
                     task.plan.trims ? DirectBlock::kTrimmed : DirectBlock::kPadded);
  if (const Block next = task.next(); next.pixels())
    inputs.later = share_of(conv.inputs_of(next), conv.x, in);
  for_each_piece(task.channels.out, kPanel, [&](Range panel) {
    const Range out{group * conv.out_channels + panel.first, panel.count};
    const Results results(conv, task.block, out);
    inputs.forward(conv, group, panel, task.packed, results.view());
    finish(conv, task.block, out.first, results.view());
  });
}

void direct_round(const GradientRound& round, Index group) {
  const WeightGrad<T>& p = round.sum.problem;
  const Range out = round.channels.out, in = round.channels.in;
  const Index rows = p.taps() * in.count;
  const Scratch<T> sums(rows * round_up(out.count, kLanes));
  const Range x_channels{group * p.in_channels + in.first, in.count};
  for (Index i = round.blocks.first; i < round.blocks.end(); i++) {
    const Block block = round.sum.plan.blocks[i];
    const DirectBlock inputs(p, p.x.slice(kC, x_channels), block, in.count,
                             crowds_second_cache(p, block) ? DirectBlock::kCopied : DirectBlock::kPadded);
    for_each_piece(out, kPanel, [&](Range panel) {
      const Index first = group * p.out_channels + panel.first, width = round_up(panel.count, kLanes);
      const GradPanel grad(round, block, {first, panel.count});
      T* const sum = sums + (panel.first - out.first) * rows;
      const Product::Left transposed{inputs.data, inputs.steps, inputs.pixels};
      Product product{rows, panel.count, block.pixels(), transposed, {grad.view.data, width}, {sum, width}};
      product.twin_rows = in.count % 2 == 0 && inputs.steps[1] == inputs.steps[0] + 1;
      product.beta = i > round.blocks.first;
      if (i + 1 < round.blocks.end()) {  // each panel fetches its share of the next block
        const Block next = round.sum.plan.blocks[i + 1];
        const Range turn{panel.first - out.first, panel.count};
        product.upcoming[0] =
            share_of(next, p.grad_y, {group * p.out_channels + out.first, out.count}).part(turn, out.count);
        product.upcoming[1] = share_of(p.inputs_of(next), p.x, x_channels).part(turn, out.count);
      }
      multiply_in_runs(product, kDepthRun);
      if (i + 1 < round.blocks.end()) return;
      round.add_filters(tap_major(sum, {panel.count, in.count, p.rows.taps, p.columns.taps}, width), first,
                        in.first);
    });
  }
}

}  // namespace convolt::CONVOLT_TARGET
