// A slab is a task's own copy of the inputs that a block of outputs reads, padding included. Unless it is
// plain, neighbouring outputs read neighbouring cells whatever the stride.
#pragma once

#include "core/blocks.h"
#include "core/problem.h"

namespace convolt {

// Cells go [row run][column run][image][row][column].
struct Slab {
  Axis row_axis, column_axis;
  Block block;
  Runs rows, columns;
  Index row_step = 1, column_step = 1;  // cells from one output to the next

  // An `unfolded` slab has a run for each column of taps, so that its rows are as long as the block's.
  Slab(const Axis& row_axis, const Axis& column_axis, const Block& block, bool unfolded = false)
      : row_axis(row_axis),
        column_axis(column_axis),
        block(block),
        rows(row_axis, block.rows.count),
        columns(column_axis, block.columns.count, unfolded) {}

  // The same inputs as one run an axis, which is quicker to copy. Unless `always`, only where few of its
  // cells go unread; along the rows, which come in whole cache lines anyway, up to a third may.
  static Slab plain(Axis rows, Axis columns, Block block, bool always = false) {
    const auto merges = [&](const Axis& axis, Index gap) {
      return always || axis.stride <= std::max(axis.taps + gap, std::min<Index>(axis.reach({0, 1}).count, 4));
    };
    return merged(rows, columns, block, merges(rows, 0), merges(columns, columns.taps / 2));
  }

  // A slab whose row i serves the block's rows 2i and 2i + 1. Its columns may be `plain`.
  static Slab of_row_pairs(Axis rows, Axis columns, Block block, bool plain) {
    rows.taps += rows.stride, rows.stride *= 2;
    block.rows = {block.rows.first / 2, ceil_div(block.rows.count, 2)};
    return merged(rows, columns, block, false, plain);
  }

  Index image_cells() const { return rows.length * columns.length; }
  Index run_cells() const { return block.images.count * image_cells(); }
  Index cells() const { return rows.count * columns.count * run_cells(); }

  // The cell that tap (0, 0) of an output reads, and how much further another tap's lies.
  Index cell(Index image, Index row, Index column) const {
    return image * image_cells() + row * row_step * columns.length + column * column_step;
  }
  Index row_tap(Index tap) const { return along(rows, tap, columns.count * run_cells(), columns.length); }
  Index column_tap(Index tap) const { return along(columns, tap, run_cells(), 1); }

  // The cells from there on that hold all the inputs of one row of taps.
  Index row_tap_span() const {
    return (columns.count - 1) * run_cells() + cell(block.images.count - 1, block.rows.count, 0);
  }

 private:
  // A slab with a single run `down` the rows, `across` the columns, or both.
  static Slab merged(Axis rows, Axis columns, Block block, bool down, bool across) {
    const auto merge = [](Axis& axis, Range& range) {
      const Index step = std::exchange(axis.stride, 1);
      range = {range.first * step, (range.count - 1) * step + 1};
      return step;
    };
    const Index row_step = down ? merge(rows, block.rows) : 1,
                column_step = across ? merge(columns, block.columns) : 1;
    Slab slab(rows, columns, block);
    slab.row_step = row_step, slab.column_step = column_step;
    return slab;
  }

  static Index along(const Runs& runs, Index tap, Index run_stride, Index cell_stride) {
    if (runs.count == 1) return tap * runs.spacing * cell_stride;
    return tap % runs.count * run_stride + tap / runs.count * runs.spacing * cell_stride;
  }
};

}  // namespace convolt
