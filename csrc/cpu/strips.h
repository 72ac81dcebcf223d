// Sliding filters over an image where it lies. A strip of outputs loads each input once, and uses it for all
// the adjacent taps that read it. Inputs that are all padding are left out.
//
// What each strip reads is worked out once and listed, so that the kernels, which run for every channel and
// image, do next to no arithmetic on indices.
#pragma once

#include <span>

#include "core/plan.h"
#include "core/scratch.h"
#include "cpu/simd.h"

namespace convolt::CONVOLT_TARGET {

// The strips side by side whose sums fit the registers.
constexpr int kStrips = kRegisters / (2 * kStrip);

enum Vectors {
  kOfChannels,  // strips go along the rows
  kOfGroups,    // the same, but each lane picks its inputs from its own group's lanes
  kOfColumns,   // strips go down the columns
};

// The inputs that some adjacent taps read, of one input channel of a group.
struct Line {
  Index offset;  // from the corner of the strips
  Index weight;  // where the first tap's weight or sum lies
  int taps, channel;
  unsigned real[kStrips];   // a bit for each input that is no padding
  Lanes lanes[kStrips][2];  // kOfColumns: the same for its lanes; at stride 2 it is two vectors
};

// Some strips side by side.
struct Strips {
  Index input, output;  // offsets of their corners in an image
  Index count;          // outputs in each
  Index width;          // outputs across all
  const Line *lines, *end;
};

// All the strips of an image of a block.
class Patch {
 public:
  // `x` and `y` are the strides of the inputs and outputs, and `pitch` leads from a tap's weight to the next.
  Patch(const ConvShape& shape, const Block& block, const Shape& x, const Shape& y, Index pitch, bool down);

  // Calls `body(strips)` with as many as are listed at a time.
  template <class Body>
  void for_each_list(Body body) const {
    const Scratch<Strips> strips(kMostStrips);
    const Scratch<Line> lines(most_lines());
    for (Index done = 0, count; (count = list(done, strips, lines)); done += count)
      body(std::span<const Strips>(strips.data(), count));
  }

  // Offsets from one to the next: along a strip, and between strips.
  struct Steps {
    Index cell, cell_strip, output, output_strip, weight;
  };

  const Sliding sliding;
  Steps steps;

 private:
  static constexpr Index kMostStrips = 512;

  Index lines_of_one() const {
    return ceil_div(along_.taps, std::min<Index>(sliding.most, 2)) * across_.taps * channels_;
  }
  Index most_lines() const { return 2 * (kMostStrips + lines_of_one()); }

  // Lists the strips after the `skipped` ones until either table is full. Returns their number.
  Index list(Index skipped, Strips* strips, Line* lines) const;
  Line* list_lines(Index first, Index side, const Strips& strips, Line* next) const;

  const bool down_;
  const Axis along_, across_;
  const Index channels_, channel_stride_, pitch_;
  const Index weight_across_, input_along_, input_across_, output_along_, output_across_;  // strides
};

// The lines that share what a visit fetches, since a burst of prefetches would stall.
constexpr Index kShares = kStrips * kVectorBytes > kCacheLine ? 3 : 1;

// Rows of memory that later strips will need: as much as one visit reads, or several `times` that.
template <int Stride>
struct Ahead {
  static constexpr Index kRow = kStrip * Stride * kLanes, kAll = kStrips * Stride * kRow;

  const T* data;
  Index times = 1, row_stride = kRow;

  CONVOLT_INLINE void fetch(Index share) const {
    constexpr Index kCount = ceil_div(kRow, kShares);
    const T* row = data + share * kCount;
    for (Index left = times; left; left--) {
      CONVOLT_UNROLL
      for (int i = 0; i < kStrips * Stride; i++, row = in_register(row + row_stride)) {
        CONVOLT_UNROLL
        for (Index j = 0; j < kCount; j += kLine) prefetch(row + j);
      }
    }
  }
};

// Some strips of one vector of channels, or of one plane. `Stride` is Sliding::stride.
template <int Stride, Vectors Kind, class Element>
struct Visit {
  static constexpr bool kOfPlane = Kind == kOfColumns;

  const Strips& strips;
  const Patch::Steps& steps;
  const T* x;
  Element* y;     // the outputs, or their gradients
  Index channel;  // of `y`
  Ahead<Stride> x_ahead;
  Ahead<1> y_ahead;
  Lanes x_lanes = {};  // unless kOfPlane
  Index y_lanes = 0;
  IntVec leaders = {};  // kOfGroups: for each lane, the lane of its group's first input

  // Calls `body(strip, output, address, lanes)` for each vector of `y`.
  template <class Body>
  CONVOLT_INLINE void for_each_output(Body body) const {
    const Index count = strips.count, step = steps.output;
    CONVOLT_UNROLL
    for (int strip = 0; strip < kStrips; strip++) {
      const Index left = strips.width - strip * (kOfPlane ? kLanes : 1);
      if (left <= 0) break;
      const Index lanes = kOfPlane ? std::min(left, kLanes) : y_lanes;
      Element* address = y + strips.output + strip * steps.output_strip;
      CONVOLT_UNROLL
      for (int i = 0; i < kStrip; i++, address = in_register(address + step)) {
        if (i && i == count) break;
        body(strip, i, address, lanes);
      }
    }
  }

  // Calls `body.operator()<Taps>(line's weight, slide)` for each line.
  // `slide(use)` calls `use(strip, output, tap, input)`.
  template <class Body>
  CONVOLT_INLINE void for_each_line(Body body) const {
    const T* const corner = x + strips.input;
    for (const Line *line = strips.lines, *end = strips.end; line < end; line++) {
      if (const Index number = line - strips.lines; kShares > 1 && number < kShares) fetch(number);
      const auto run = [&]<int Taps>() CONVOLT_INLINE {
        body.template operator()<Taps>(line->weight, [&](auto use) CONVOLT_INLINE {
          CONVOLT_UNROLL
          for (int strip = 0; strip < kStrips; strip++)
            slide<Taps>(*line, strip, corner + line->offset + strip * steps.cell_strip, steps.cell, use);
        });
      };
      if (line->taps == 3) {
        run.template operator()<3>();
      } else if (line->taps == 2) {
        run.template operator()<2>();
      } else if (Kind == kOfGroups || line->taps == 1) {
        run.template operator()<1>();
      } else if (Stride == 2 || Sliding::longest(kMachine) == 5 || line->taps == 5) {
        run.template operator()<5>();
      } else {
        run.template operator()<7>();
      }
    }
    for (Index number = kShares > 1 ? strips.end - strips.lines : 0; number < kShares; number++)
      fetch(number);
  }

 private:
  CONVOLT_INLINE void fetch(Index share) const {
    x_ahead.fetch(share);
    y_ahead.fetch(share);
  }

  template <int Taps, class Use>
  CONVOLT_INLINE void slide(const Line& line, int strip, const T* cell, Index step, Use use) const {
    constexpr int kCells = (kStrip - 1) * Stride + Taps;
    const unsigned real = line.real[strip];
    const Lanes low = (kOfPlane ? line.lanes[strip][0] : x_lanes).held(),
                high = kOfPlane && Stride == 2 ? line.lanes[strip][1].held() : low;
    const IntVec picks = leaders + line.channel;
    const auto all = [&](bool checked) CONVOLT_INLINE {
      CONVOLT_UNROLL
      for (int k = 0; k < kCells; k++, cell = in_register(cell + step)) {
        if (checked && __builtin_expect(!(real >> k & 1), false)) continue;
        Vec input = in_register(low.load(cell));
        if (Kind == kOfGroups) input = pick(input, picks);
        if (kOfPlane && Stride == 2)
          input = shuffle<[](int lane) { return 2 * lane; }>(input, high.load(cell + kLanes));
        CONVOLT_UNROLL
        for (int t = 0; t < Taps; t++) {
          if (k >= t && (k - t) % Stride == 0 && (k - t) / Stride < kStrip)
            use(strip, (k - t) / Stride, t, input);
        }
      }
    };
    if (real == (1u << kCells) - 1) return all(false);
    if (real) all(true);
  }
};

}  // namespace convolt::CONVOLT_TARGET
