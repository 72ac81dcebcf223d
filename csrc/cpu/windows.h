// Walking the windows of a pooling, with vectors along the channels or along the width. Either walk hands its
// body a few vectors of outputs at a time, behind the same interface.
#pragma once

#include <limits>

#include "core/plan.h"
#include "core/scratch.h"
#include "cpu/simd.h"

namespace convolt::CONVOLT_TARGET {

constexpr int kTogether = 4;  // vectors of outputs that are worked on at once, if their windows have one size

// A block's windows on one axis: cells `first`, `first + step`, ... counted from the start of `reach`.
struct Windows {
  Scratch<Range> cells;
  Index count, step;
  Range reach{std::numeric_limits<Index>::max(), 0};

  template <class Window>
  Windows(Range outputs, Index step, Window window) : cells(outputs.count), count(outputs.count), step(step) {
    Index end = 0;
    for (Index i = 0; i < count; i++) {
      cells[i] = window(outputs.first + i);
      reach.first = std::min(reach.first, cells[i].first);
      end = std::max(end, stop(i));
    }
    reach.count = std::max<Index>(end - reach.first, 0);
    for (Index i = 0; i < count; i++) cells[i].first -= reach.first;
  }

  Index stop(Index i) const { return cells[i].first + (cells[i].count - 1) * step + 1; }

  // Calls `body.operator()<n>(i)` for runs of `n` windows of one size.
  template <class Body>
  CONVOLT_INLINE void for_each_run(Body body) const {
    const Range* const all = cells;
    for (Index i = 0, end = count; i < end;) {
      bool alike = i + kTogether <= end;
      for (int p = 1; alike && p < kTogether; p++) alike = all[i + p].count == all[i].count;
      alike ? body.template operator()<kTogether>(i) : body.template operator()<1>(i);
      i += alike ? kTogether : 1;
    }
  }
};

template <int Count>
struct Outputs {
  static constexpr int kCount = Count;
  Index height, width;  // of the windows
  Index lanes;

  template <class Body>
  CONVOLT_INLINE static void each(Body body) {
    CONVOLT_UNROLL
    for (int p = 0; p < Count; p++) body(p);
  }
};

// Neighbours in a row, and a vector of their channels. Or one pixel, and neighbouring vectors.
template <int Count>
struct PixelOutputs : Outputs<Count> {
  Index image, first_row, first_column, channel;
  Index down, across, column_step;
  bool one_pixel;
  const T* corners[Count];
  Index left[Count];

  Index row(int) const { return first_row; }
  T* in(const View<T>& array, int p) const {
    return array.at(image, 0, first_row, first_column) + channel +
           p * (one_pixel ? kLanes : array.stride[kW]);
  }
  Vec of_columns(const T* values, int p) const { return splat(values[first_column + (one_pixel ? 0 : p)]); }

  // The column of cell `j` of the windows is the sum of these two.
  IntVec column_of(Index j) const { return IntVec{} + Int(j * column_step); }
  Int column_origin(int p) const { return Int(left[p]); }

  // Calls `use(p, value, i, j)` for cell (i, j) of each window. A cell that a window lacks reads as `absent`.
  template <class Use>
  CONVOLT_INLINE void read(T /*absent*/, Use use) const {
    for (Index i = 0; i < this->height; i++) {
      for (Index j = 0, offset = i * down + channel; j < this->width; j++, offset += across) {
        this->each([&](int p) { use(p, load(corners[p] + offset, this->lanes), i, j); });
      }
    }
  }

  // Combines the cells of each window, in no particular order.
  template <class Combine>
  CONVOLT_INLINE void fold(T neutral, Vec (&totals)[Count], Combine combine) const {
    this->each([&](int p) { totals[p] = splat(neutral); });
    read(neutral, [&](int p, Vec value, Index, Index) { totals[p] = combine(totals[p], value); });
  }
};

template <class Body>
[[gnu::noinline, gnu::flatten]] void walk_pixels(const View<const T> x, const Windows& rows,
                                                 const Windows& columns, bool cold, Body body) {
  const Range* const across = columns.cells;
  const Index channels = x.size[kC];
  const bool streams = channels > kLanes && columns.step == 1 && x.stride[kW] == channels &&
                       (cold || x.stride[kH] > 16 * kDepthRun);
  for (Index n = 0; n < x.size[kN]; n++) {
    for (Index h = 0; h < rows.count; h++) {
      // Long rows are too far apart for the hardware to see that the next ones will be needed,
      // and it fetches any too late from memory.
      const Range down = rows.cells[h];
      const Index fresh =
          streams ? std::min(down.count, h + 1 < rows.count ? rows.cells[h + 1].first - down.first : 2) : 0;
      columns.for_each_run([&]<int Count>(Index w) CONVOLT_INLINE {
        const Index stop = columns.stop(w + Count - 1);
        const Index cells =
            (w + Count < columns.count ? std::min(across[w + Count].first, stop) : stop) - across[w].first;
        const T* const upcoming = x.at(n, 0, down.first + down.count * rows.step, across[w].first);
        const auto visit = [&]<int Many>(Range range) CONVOLT_INLINE {
          constexpr bool kOnePixel = Many > Count;
          PixelOutputs<Many> outputs{{down.count, across[w].count, 0},
                                     n,
                                     h,
                                     w,
                                     0,
                                     rows.step * x.stride[kH],
                                     columns.step * x.stride[kW],
                                     columns.step,
                                     kOnePixel,
                                     {},
                                     {}};
          outputs.each([&](int p) {
            outputs.left[p] = across[w + (kOnePixel ? 0 : p)].first;
            outputs.corners[p] = x.at(n, 0, down.first, outputs.left[p]) + kOnePixel * p * kLanes;
          });
          constexpr Index kWidth = Many / Count * kLanes;
          const auto at = [&](Index c, Index lanes) CONVOLT_INLINE {
            // Each vector of channels fetches its share, since a burst of prefetches would stall.
            for (Index i = 0; i < fresh; i++) {
              for (Index k = 0; k < cells * kWidth; k += kLine)
                prefetch(upcoming + i * outputs.down + c * cells + k);
            }
            outputs.channel = c;
            outputs.lanes = lanes;
            body(outputs);
          };
          if constexpr (kOnePixel) {
            for (Index c = range.first; c < range.end(); c += kWidth) at(c, kLanes);
          } else {
            for_each_vector(range.count,
                            [&](Index c, Index lanes) CONVOLT_INLINE { at(range.first + c, lanes); });
          }
        };
        const Index wide = Count > 1 ? 0 : channels / (kTogether * kLanes) * (kTogether * kLanes);
        if constexpr (Count == 1) visit.template operator()<kTogether>({0, wide});
        visit.template operator()<Count>({wide, channels - wide});
      });
    }
  }
}

// As many neighbouring outputs of a row as have all their cells in two vectors of inputs.
struct Segment {
  Range outputs, inputs;
  Index width;
  const IntVec* picks;        // [cell][output]: the lane of those two vectors, or -1
  Lanes low = {}, high = {};  // of those, that hold inputs
};

// The widest window that the walk along the width takes.
constexpr Index kWidestWindow = kLanes / 2 + 1;

// The same segment of neighbouring rows.
template <int Count>
struct RowOutputs : Outputs<Count> {
  Index image, channel, first_row, down;
  const Segment& segment;
  const T* corners[Count];

  Index row(int p) const { return first_row + p; }
  T* in(const View<T>& array, int p) const {
    return array.at(image, channel, first_row + p) + segment.outputs.first;
  }
  Vec of_columns(const T* values, int) const { return load(values + segment.outputs.first); }
  IntVec column_of(Index j) const { return segment.picks[j]; }
  Int column_origin(int) const { return Int(segment.inputs.first); }

  template <class Use>
  CONVOLT_INLINE void read(T absent, Use use) const {
    for (Index i = 0; i < this->height; i++)
      pick_cells(inputs(i), absent, [&](int p, Vec value, Index j) { use(p, value, i, j); });
  }

  // The rows are combined first, which needs no picking.
  template <class Combine>
  CONVOLT_INLINE void fold(T neutral, Vec (&totals)[Count], Combine combine) const {
    this->each([&](int p) { totals[p] = splat(neutral); });
    if (!this->height) return;
    Inputs all = inputs(0);
    for (Index i = 1; i < this->height; i++) {
      const Inputs next = inputs(i);
      this->each([&](int p) {
        all.first[p] = combine(all.first[p], next.first[p]);
        all.second[p] = combine(all.second[p], next.second[p]);
      });
    }
    pick_cells(all, neutral, [&](int p, Vec value, Index) { totals[p] = combine(totals[p], value); });
  }

 private:
  struct Inputs {
    Vec first[Count], second[Count];
  };

  CONVOLT_INLINE Inputs inputs(Index i) const {
    Inputs row;
    this->each([&](int p) {
      const T* const cells = corners[p] + i * down;
      row.first[p] = segment.low.load(cells), row.second[p] = segment.high.load(cells + kLanes);
    });
    return row;
  }

  template <class Use>
  CONVOLT_INLINE void pick_cells(const Inputs& row, T absent, Use use) const {
    const bool narrow =
        kVectorBytes < 64 && segment.inputs.count <= kLanes;  // AVX-512 picks from two at once
    for (Index j = 0; j < this->width; j++) {
      const IntVec lanes = segment.picks[j];
      this->each([&](int p) {
        const Vec cells = narrow ? pick(row.first[p], lanes) : pick(row.first[p], row.second[p], lanes);
        use(p, lanes < 0 ? splat(absent) : cells, j);
      });
    }
  }
};

template <class Body>
[[gnu::noinline, gnu::flatten]] void walk_rows(const View<const T> x, const Windows& rows,
                                               const Windows& columns, Body body) {
  const Scratch<Segment> segments(columns.count);
  const Scratch<IntVec> picks(columns.count * kWidestWindow);
  Segment* end = segments;
  for (Index w = 0; w < columns.count; w = end++->outputs.end()) {
    IntVec* const lanes = picks + (end - segments) * kWidestWindow;
    std::fill_n(lanes, kWidestWindow, IntVec{} - 1);
    *end = {{w, 0}, {columns.cells[w].first, 0}, 0, lanes};
    for (Index i = 0; i < kLanes && w + i < columns.count; i++) {
      const Index start = columns.cells[w + i].first - end->inputs.first,
                  stop = columns.stop(w + i) - end->inputs.first;
      if (start < 0 || stop > 2 * kLanes) break;
      for (Index j = 0; j < columns.cells[w + i].count; j++) lanes[j][i] = Int(start + j * columns.step);
      *end = {{w, i + 1},
              {end->inputs.first, std::max(end->inputs.count, stop)},
              std::max(end->width, columns.cells[w + i].count),
              lanes};
    }
    end->low = Lanes::of(inside(0, 1, kLanes, end->inputs.count));
    end->high = Lanes::of(inside(kLanes, 1, kLanes, end->inputs.count));
  }
  // Several short rows at once are no pattern that the hardware fetches ahead.
  const Index ahead = x.stride[kH] <= 32 * kLine ? 64 * kLine : 0;
  for (Index n = 0; n < x.size[kN]; n++) {
    for (Index c = 0; c < x.size[kC]; c++) {
      rows.for_each_run([&]<int Count>(Index h) CONVOLT_INLINE {
        const T* upcoming = x.at(n, c, rows.cells[h].first) + ahead;
        const Index span = ahead ? (rows.stop(h + Count - 1) - rows.cells[h].first) * x.stride[kH] : 0;
        for (Index k = 0; k < span; k += kLine) prefetch(upcoming + k);
        for (const Segment* segment = segments; segment < end; segment++) {
          RowOutputs<Count> outputs{{rows.cells[h].count, segment->width, segment->outputs.count},
                                    n,
                                    c,
                                    h,
                                    rows.step * x.stride[kH],
                                    *segment,
                                    {}};
          outputs.each([&](int p) {
            outputs.corners[p] = x.at(n, c, rows.cells[h + p].first) + segment->inputs.first;
          });
          body(outputs);
        }
      });
    }
  }
}

}  // namespace convolt::CONVOLT_TARGET
