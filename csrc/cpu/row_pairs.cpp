// First layers, two rows of outputs at a time (core/row_pairs.h).
//
// Their sums are too short to pay for the micro-kernel's start and finish, so this kernel goes from tile to
// tile itself, and the four sums of a tile meet without a pass of their own.
#include "core/row_pairs.h"

#include <limits>

#include "cpu/methods.h"

namespace convolt::CONVOLT_TARGET {
namespace {

constexpr Index kShortSum = 25;  // products that take less time than fetching the memory of their result

// A pixel of both rows, or a vector of pixels: where its inputs and its results lie.
struct Spot {
  Index input, upper, lower;
};

struct RowSums {
  const T* inputs = nullptr;
  const Index* steps[kRowSums + 1] = {};  // where each sum's offsets into the inputs start
  const T *filters, *bias;                // a row of filters for each step
  Index pitch;
  T* results;
  Index channel_stride;
  bool relu;
  bool fetches;  // the memory of its results
};

template <bool ByChannels>
constexpr int kTileSpots = ByChannels ? kTileRows : kTileVectors;

// Computes `Count` filters, or vectors of them, from `first` on. The spots are whole tiles.
template <bool ByChannels, int Count>
[[gnu::flatten]] void sum_rows(const RowSums& s, Index first, const Spot* spots, const Spot* end) {
  constexpr int kSpots = kTileSpots<ByChannels>;
  const auto each = [](auto body) CONVOLT_INLINE { for_tile<Count, kSpots>(body); };
  const auto filter = [](const T* row, int i) { return ByChannels ? load(row + i * kLanes) : splat(row[i]); };
  for (; spots < end; spots += kSpots) {
    const T *inputs[kSpots], *filters = s.filters + first;
    for_tile<1, kSpots>([&](int, int j) { inputs[j] = in_register(s.inputs + spots[j].input); });
    const Index* step = s.steps[0];
    Vec sums[Count][kSpots];
    volatile Vec kept[Count][kSpots];  // the registers hold only one set
    const auto add = [&](RowSum sum) CONVOLT_INLINE {
      for (const Index* const last = s.steps[sum + 1]; step != last; step = in_register(step + 1)) {
        const Index offset = in_register(*step);
        if constexpr (ByChannels) {
          for_tile<kSpots, Count>(
              [&](int j, int i) { sums[i][j] += inputs[j][offset] * filter(filters, i); });
        } else {
          each([&](int i, int j) { sums[i][j] += filter(filters, i) * load(inputs[j] + offset); });
        }
        filters = in_register(filters + s.pitch);
      }
    };
    const auto each_result = [&](Index Spot::* row, auto body) CONVOLT_INLINE {
      const Index stride = ByChannels ? kLanes : s.channel_stride;
      T* const results = s.results + (ByChannels ? first : first * stride);
      for_tile<1, kSpots>([&](int, int j) {
        T* to = results + spots[j].*row;
        for_tile<Count, 1>([&](int i, int) {
          body(to, sums[i][j]);
          to = ByChannels ? to + stride : in_register(to + stride);
        });
      });
    };
    const auto fetch = [&](Index Spot::* row) CONVOLT_INLINE {
      if (kMachine.has_line_vectors() && s.fetches)
        each_result(row, [](T* to, Vec&) CONVOLT_INLINE { prefetch<1>(to + kLanes - 1); });
    };
    const auto write = [&](Index Spot::* row) CONVOLT_INLINE {
      if (s.relu) return each_result(row, [](T* to, Vec v) { store(to, relu(v)); });
      each_result(row, [](T* to, Vec v) { store(to, v); });
    };
    fetch(&Spot::lower);
    each([&](int i, int j) { sums[i][j] = filter(s.bias + first, i); });
    add(kPlus);
    each([&](int i, int j) { kept[i][j] = std::exchange(sums[i][j], Vec{}); });
    add(kMinus);
    each([&](int i, int j) {
      const Vec plus = kept[i][j];
      kept[i][j] = plus + sums[i][j], sums[i][j] = computed(plus - sums[i][j]);
    });
    fetch(&Spot::upper);
    add(kLower);
    write(&Spot::lower);
    each([&](int i, int j) { sums[i][j] = kept[i][j]; });
    add(kUpper);
    write(&Spot::upper);
  }
}

template <bool ByChannels>
constexpr auto kRowKernels = []<int... i>(std::integer_sequence<int, i...>) {
  return std::array{&sum_rows<ByChannels, i + 1>...};
}(std::make_integer_sequence<int, kTileSpots<!ByChannels>>());

bool any(IntVec mask) { return sum_lanes(mask ? splat(1) : Vec{}) > 0; }

// Whether no sum of products of such values can overflow. Such a sum is at most 4,096 times a product.
bool is_moderate(const T* values, Index count) {
  const IntVec limit = IntVec(sqrt(splat(std::numeric_limits<T>::max() / 65536)));
  IntVec large{};
  for_each_vector(count, [&](Index i, Index lanes) {
    large |= (IntVec(load(values + i, lanes)) & std::numeric_limits<Int>::max()) > limit;
  });
  return !any(large);
}

bool has_zeros(const T* rows, Index count, Index width, Index used) {
  IntVec zeros{};
  for (const T* row = rows; row < rows + count; row += width) {
    for_each_vector(
        used, [&](Index k, Index lanes) { zeros |= (load(row + k) == 0) & (lane_numbers() < Int(lanes)); });
  }
  return any(zeros);
}

// Writes [term][column][channel][filter], and returns the longest piece: `longest`, or 1 if the rows may not
// be mixed. They may not under a weight of zero: masks and filters made by hand count on it to hide its
// input.
Index pack_terms(const ConvShape& shape, const Filters<const T>& filters, Index group, Index longest, T* to) {
  const FilterChunk all{group, {0, shape.out_channels}, {0, shape.in_channels}};
  const Index width = all.width(), pitch = kMachine.odd_lines(width),
              steps = shape.columns.taps * shape.in_channels, count = shape.rows.taps * steps * width;
  const Scratch<T> taps(count);
  pack_chunk(filters, all, taps);
  if (longest > 1 && (has_zeros(taps, count, width, shape.out_channels) || !is_moderate(taps, count)))
    longest = 1;
  for_each_row_term(shape.rows, longest, [&](RowSum, const RowTerm& term, Index tap) {
    zero(to, steps * pitch);
    for (Index i = 0; i < longest; i++, tap += shape.rows.stride) {
      const T weight = T(term.weights[i]);
      for (Index step = 0; weight && step < steps; step++) {
        const T* const from = taps + (tap * steps + step) * width;
        T* const sum = to + step * pitch;
        for (Index k = 0; k < width; k += kLanes) store(sum + k, load(sum + k) + weight * load(from + k));
      }
    }
    to += steps * pitch;
  });
  return longest;
}

// Writes a + sign * b, and a vector of zeros for the spare lanes of short rows.
void combine(const T* a, T sign, const T* b, Index count, T* to) {
  for_each_vector(count, [=](Index i, Index n) { store(to + i, load(a + i, n) + sign * load(b + i, n)); });
  store(to + count, Vec{});
}

// A block's slab, and after it the sums and differences of its rows. It has a plane for each channel, or a
// single one of whole pixels.
class PairedInputs {
 public:
  PairedInputs(const ConvShape& shape, const View<const T>& x, const Block& block, bool by_channels)
      : shape_(shape),
        slab_(Slab::of_row_pairs(shape.rows, shape.columns, block, by_channels)),
        cell_(by_channels && x.channels_adjacent() ? shape.in_channels : 1),
        planes_(shape.in_channels / cell_),
        plane_(kMachine.odd_lines(slab_.cells() * cell_ + kLanes)),
        mixed_(kMachine.odd_lines(slab_.row_tap_span() * cell_ + kLanes)),
        data_(planes_ * (plane_ + RowTermCounts(shape.rows).mixed * mixed_)) {
    cell_ > 1 ? load_pixels(x, slab_, cell_, data_) : load_planes(x, slab_, plane_, data_);
  }

  bool moderate() const { return is_moderate(data_, (planes_ - 1) * plane_ + slab_.cells() * cell_); }

  // Mixes the rows for pieces of up to `longest` taps, and lists the steps of the sums in `table`.
  void mix(Index longest, Index* table, RowSums& sums) const {
    sums.inputs = data_;
    std::ranges::fill(sums.steps, table);
    const Index span = slab_.row_tap_span() * cell_;
    Index next = planes_ * plane_;
    for_each_row_term(shape_.rows, longest, [&](RowSum sum, const RowTerm& term, Index tap) {
      const auto row = [&](Index i) { return slab_.row_tap(tap + i * shape_.rows.stride) * cell_; };
      Index start = row(term.row), plane = plane_;
      if (term.sign) {
        for (Index c = 0, other = row(term.other); c < planes_; c++) {
          const T* const from = data_ + c * plane_;
          combine(from + start, T(term.sign), from + other, span, data_ + next + c * mixed_);
        }
        start = std::exchange(next, next + planes_ * mixed_), plane = mixed_;
      }
      const Index channel = cell_ > 1 ? 1 : plane;
      for (Index j = 0; j < shape_.columns.taps; j++) {
        const Index column = start + slab_.column_tap(j) * cell_;
        for (Index c = 0; c < shape_.in_channels; c++) *table++ = column + c * channel;
      }
      std::fill(sums.steps + sum + 1, std::end(sums.steps), table);
    });
  }

  // Lists the spots of `pixels` each, and repeats the last to fill a tile. Returns their end. The last spot
  // of a row overlaps the one before it, and a lower row that does not exist goes where the upper one will.
  Spot* list_spots(const View<T>& y, Index pixels, Index tile, Spot* spots) const {
    const Index width = y.size[kW], last = std::max<Index>(width - pixels, 0),
                input_step = slab_.column_step * cell_, output_step = y.stride[kW];
    Spot* end = spots;
    for (Index image = 0; image < y.size[kN]; image++) {
      for (Index row = 0; row < y.size[kH]; row += 2) {
        const Index input = slab_.cell(image, row / 2, 0) * cell_, upper = y.at(image, 0, row) - y.data,
                    lower = upper + (row + 1 < y.size[kH]) * y.stride[kH];
        for (Index next = 0; next < width; next += pixels) {
          const Index column = std::min(next, last), across = column * output_step;
          *end++ = {input + column * input_step, upper + across, lower + across};
        }
      }
    }
    for (; (end - spots) % tile; end++) *end = end[-1];
    return end;
  }

 private:
  const ConvShape& shape_;
  const Slab slab_;
  const Index cell_, planes_, plane_, mixed_;
  const Scratch<T> data_;
};

// A few filters at a time go through all spots.
template <bool ByChannels>
void sum_block(const RowSums& sums, const PairedInputs& inputs, const View<T>& results) {
  constexpr Index kPixels = ByChannels ? 1 : kLanes, kFilters = ByChannels ? kLanes : 1;
  const auto [images, filters, height, width] = results.size;
  const Scratch<Spot> spots(images * ceil_div(height, 2) * ceil_div(width, kPixels) + kTileSpots<ByChannels>);
  const Spot* const end = inputs.list_spots(results, kPixels, kTileSpots<ByChannels>, spots);
  const Index units = ceil_div(filters, kFilters), parts = ceil_div(units, kTileSpots<!ByChannels>);
  for (Index i = 0; i < parts; i++) {
    const Range part = share(units, parts, i);
    kRowKernels<ByChannels>[part.count - 1](sums, part.first* kFilters, spots, end);
  }
}

}  // namespace

// The last element of a group's filters is the length of their longest piece.
void pack_row_pairs(const ConvShape& shape, const Filters<const T>& filters, T* to) {
  const Index size = row_filter_size(shape, kMachine);
  for (Index group = 0; group < shape.groups; group++, to += size)
    to[size - 1] = T(pack_terms(shape, filters, group, kLongestRowPiece, to));
}

void row_pairs_group(const ConvTask& task, Index group) {
  const Conv<T>& conv = task.conv;
  const bool by_channels = task.plan.by_channels;
  const Range out = task.channels.out, all_out{group * conv.out_channels + out.first, out.count};
  const PairedInputs inputs(conv, conv.x.slice(kC, piece(conv.x.size[kC], conv.in_channels, group)),
                            task.block, by_channels);

  // Mixing would turn an infinity into NaN, so a block with extreme values takes one tap at a time.
  const Index size = row_filter_size(conv, kMachine);
  const T* const packed = task.packed + group * size;
  const bool repacks = packed[size - 1] > 1 && !inputs.moderate();
  const Scratch<T> single_taps(repacks ? size : 0);
  const Index longest =
      repacks ? pack_terms(conv, conv.filters, group, 1, single_taps) : Index(packed[size - 1]);

  const Scratch<T> bias(round_up(out.count, kLanes));
  for_each_vector(out.count, [&](Index k, Index lanes) {
    store(bias + k, conv.bias ? load(conv.bias + all_out.first + k, lanes) : Vec{});
  });

  // The kernels store whole vectors.
  const View<T> y = task.block.of(conv.y, all_out);
  Shape room = y.size;
  if (by_channels) room[kC] = round_up(room[kC], kLanes);
  if (!by_channels) room[kW] = std::max(room[kW], kLanes);
  const bool in_place = !conv.epilogue.pool && room == y.size && y.stride[by_channels ? kC : kW] == 1;
  const Scratch<T> staged(in_place ? 0 : room[kN] * room[kC] * room[kH] * room[kW]);
  View<T> results = in_place      ? y
                    : by_channels ? pixel_major(staged.data(), room, room[kC])
                                  : c_ordered(staged.data(), room);
  results.size = y.size;

  RowSums sums{.filters = (repacks ? single_taps : packed) + out.first,
               .bias = bias,
               .pitch = kMachine.odd_lines(conv.out_channels),
               .results = results.data,
               .channel_stride = results.stride[kC],
               .relu = early_relu(conv),
               .fetches = in_place && conv.taps() * conv.in_channels <= kShortSum};
  const Scratch<Index> steps(2 * conv.taps() * conv.in_channels);
  inputs.mix(longest, steps, sums);
  (by_channels ? sum_block<true> : sum_block<false>)(sums, inputs, results);
  finish(conv, task.block, all_out.first, results);
}

}  // namespace convolt::CONVOLT_TARGET
