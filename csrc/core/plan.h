// Choosing a method and cutting it into tasks, by a cost model.
//
// Whatever can change a result's bits follows from the shape and the layouts alone: the Choice,
// `streams_filters`, `pixelwise`, the blocks of row pairs, and a weight gradient's blocks, parts and rounds.
// The thread count only moves the other cuts.
#pragma once

#include <string>

#include "core/machine.h"
#include "core/slab.h"
#include "core/tiling.h"

namespace convolt {

// The depth that the micro-kernel sums from zero at a time, as a rule.
constexpr Index kDepthRun = 256;

// The same for Winograd, whose transforms amplify the rounding errors of a sum. A panel of filters of this
// depth fits the first-level cache.
constexpr Index kWinogradChunk = 64;

// The taps whose products the scatter method keeps in the first-level cache: whole register tiles.
constexpr Index kScatteredTaps = 48;

// The vectors of each row of a tile of dot products that stay there.
constexpr Index kDotRun = 64;

// The filters from which the planar method gains by an orderly copy of inputs that it could read in place.
constexpr Index kManyFilters = 64;

// The outputs in a row or a column for which the depthwise methods load each input once.
constexpr int kStrip = 8;

enum class Algorithm {
  kAuto,
  kExact,   // any method that is exact on small integers
  kDirect,  // any method but Winograd and row pairs
  kWinograd,
  kRowPairs,  // where they apply, and otherwise as kDirect
  kPlain,     // a method that multiplies all that the definition does, and in a weight gradient no more
};

// The kernels look their tasks up in this order.
enum class Method {
  kDirect,           // vectors along the output channels
  kPlanar,           // vectors along the width, for few output channels
  kDepthwise,        // one or few channels a group, vectors along all
  kDepthwisePlanar,  // the same with vectors along the width
  kWinograd,
  // The rest have no weight gradient.
  kScatter,   // multiplies first and shifts afterwards
  kDots,      // vectors along the input channels
  kRowPairs,  // the smallest Winograd schemes, down the rows of a first layer
};

// When the filters are put into the form that the kernel reads.
enum class Packing {
  kEachCall,
  kAhead,         // once, for a model whose packed filters stay in cache
  kAheadCompact,  // once, for a model whose filters come from memory at each call
};

struct Layouts {
  bool planar_x, planar_y;        // the channels lie apart
  bool contiguous_rows;           // of both arrays; results may also take every other cell
  bool planar_filters = false;    // they are in C order, as the planar method reads them
  bool adjacent_filters = false;  // their input channels are
  bool adjacent_outputs = false;  // the output channels of their gradient are
  Index filter_run = 0;  // their adjacent taps, if they are neither in C order nor have adjacent channels

  bool operator==(const Layouts&) const = default;
};

// A task's share of the channels. `out` and `in` count within a group.
struct Channels {
  Range groups, out, in;

  // Those of a task that has several whole groups or a part of one, counted over all groups.
  Range outputs(Index of_a_group) const {
    return {groups.first * of_a_group + out.first, groups.count * out.count};
  }
};

// How to compute. Filters that are packed ahead are packed for one choice.
struct Choice {
  Method method = Method::kDirect;
  double cycles = 0;         // on one core
  Index chunk = 0;           // input channels at a time
  bool shared = false;       // filters take their final form once, not in each task
  bool unfolded = false;     // kPlanar: the kind of slab
  bool trims = false;        // kDirect: all products with padding are left out
  bool by_channels = false;  // vectors go along the input (kScatter) or output channels (kRowPairs)
  Tiling rows, columns;      // kWinograd

  bool always_skips_padding() const {
    return trims || depthwise() || method == Method::kScatter || method == Method::kDots;
  }
  bool depthwise() const { return method == Method::kDepthwise || method == Method::kDepthwisePlanar; }
};

// Who computes what.
struct Plan : Choice {
  int threads = 1;
  Blocks blocks;
  Blocks::Side groups, out, in;
  bool streams_filters = false;  // kPlanar: blocks are a few whole images, which many filters pass
  Index pixels_at_once = 0;      // kScatter: in one product
  bool pixelwise = false;        // kDepthwise: without strips
  bool staged = false;           // kDepthwise: tasks have room for a copy of their inputs

  // A weight gradient is the sum of `parts` partial sums, each the sum of rounds of `round` blocks.
  Index parts = 1, round = 1;

  Index task_bytes = 0, shared_bytes = 0;  // of scratch

  Index channel_tasks() const { return groups.parts * out.parts * in.parts; }
  Channels channels(Index task) const {
    return {groups[task / (in.parts * out.parts)], out[task / in.parts % out.parts], in[task % in.parts]};
  }

  // Winograd makes a product for each term, and adds those up in a plane for each pair of points.
  // Some terms may have the same filters.
  Index terms() const { return rows.points * columns.points; }
  Index filter_terms() const { return rows.filter_points * columns.filter_points; }
  Index planes() const { return rows.scheme->points * columns.scheme->points; }
  Index tiles(const Block& block) const {
    return block.images.count * rows.tiles().count(block.rows.count) *
           columns.tiles().count(block.columns.count);
  }

  // The slab of a block that is rounded up to whole tiles.
  Slab tile_slab(const ConvShape& shape, Block block) const {
    block.rows.count = round_up(block.rows.count, rows.tiles().unit());
    block.columns.count = round_up(block.columns.count, columns.tiles().unit());
    return Slab::plain(rows.filled(shape.rows), columns.filled(shape.columns), block, true);
  }

  std::string describe() const;
};

// Throws std::invalid_argument unless Winograd, or its row pairs, apply to this shape.
void require_winograd(const ConvShape& shape);

// Splits `side` of `plan` until its tasks, times `other_tasks`, can keep the threads evenly busy.
void spread(Plan& plan, Blocks::Side& side, Index other_tasks);

constexpr Index kWholePixels = 0;

// Cuts an operation that treats each of its `groups` channels alone, with vectors along them. A task takes
// long runs of at least `plane_vectors` vectors of channels, or kWholePixels. Block sides are
// multiples of `unit`, and their number of `multiple` if that is easy.
void cut_channelwise(Plan& plan, const ConvShape& shape, Index plane_vectors, Index unit, Index multiple,
                     const Machine& machine);

// The same for one that takes plane after plane.
void cut_planewise(Plan& plan, const ConvShape& shape, Index row_unit);

// The input channels whose filters the direct method packs at a time.
Index direct_chunk(const ConvShape& shape, const Machine& machine);

// The elements of a group's filters for row pairs, with a spare cache line.
Index row_filter_size(const ConvShape& shape, const Machine& machine);

// The pixels of a last, mostly empty vector that the planar method does with vectors along their sums
// instead, when it streams its filters.
inline Index odd_pixels(Index pixels, Index depth, const Machine& machine) {
  const Index rest = pixels % machine.lanes;
  return 4 * rest <= machine.lanes && rest * machine.lanes <= depth ? rest : 0;
}

// How the strips of the depthwise methods slide along the rows, or `down` the columns.
struct Sliding {
  Index spacing = 1, step;  // from an output of a strip to the next, and from an input to the next
  Index stride = 1;         // in steps
  Index most = 1;           // adjacent taps that share the inputs that are loaded

  Sliding(const ConvShape& shape, bool down, const Machine& machine) {
    const Axis& axis = down ? shape.rows : shape.columns;
    const bool mixes = !down && shape.in_channels * shape.out_channels > 1;
    step = axis.stride;
    if (axis.stride == 2 && axis.dilation == 1) {
      step = 1, stride = 2, most = mixes ? 3 : 5;
    } else if (axis.stride == 1 && (axis.dilation == 1 || 4 * axis.dilation <= axis.outputs)) {
      step = spacing = axis.dilation, most = mixes ? 3 : longest(machine);
    }
  }

  // The weights of a run stay in registers.
  static constexpr Index longest(const Machine& machine) { return machine.registers > 16 ? 7 : 5; }

  // The kernels are compiled for runs of 1, 2, 3, 5 and 7 taps.
  Index run(Index taps) const {
    return taps > 2 && most > 2 ? std::min((taps - 1) | 1, most) : std::min(taps, most);
  }
};

}  // namespace convolt
