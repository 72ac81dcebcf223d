#include "cpu/guard.h"

#include <limits>

#include "core/noise.h"
#include "cpu/copy.h"

namespace convolt::CONVOLT_TARGET {

Guard::Guard(const ConvShape& shape, const Plan& plan, const Block& block, const Slab& slab)
    : zeros(block),
      shape_(shape),
      plan_(plan),
      block_(block),
      slab_(slab),
      even_noise_(T(plan.rows.noise() * plan.columns.noise() * shape.taps())),
      energy_(slab.cells() + kLanes),
      windows_(slab.run_cells() + kLanes),
      doubtful_(block.pixels()) {
  zero(energy_, slab.cells() + kLanes);
}

void Guard::measure(const T* inputs, Index width) {
  const Index count = slab_.cells();
  T* const energy = energy_;
  const auto measure_all = [&](Index channels) CONVOLT_INLINE {
    for_each_vector(count, [&](Index first, Index cells) CONVOLT_INLINE {
      Vec sums[kLanes];
      CONVOLT_UNROLL
      for (int i = 0; i < kLanes; i++) {
        const T* pixel = inputs + (first + std::min<Index>(i, cells - 1)) * channels;
        Vec x = load(pixel), sum = x * x;
        IntVec bits = IntVec(x);
        for (Index c = kLanes; c < channels; c += kLanes)
          x = load(pixel + c), sum += x * x, bits |= IntVec(x);
        sums[i] = (bits & std::numeric_limits<Int>::max()) != 0 ? sum + kLeastEnergy<T> : sum;
      }
      store(energy + first, load(energy + first) + sum_each(sums), cells);
    });
  };
  // The loop over few channels is worth unrolling.
  if (width == kLanes) return measure_all(kLanes);
  if (width == 2 * kLanes) return measure_all(2 * kLanes);
  measure_all(width);
}

void Guard::sum_windows() {
  const Index cells =
      slab_.cell(block_.images.count - 1, block_.rows.count - 1, block_.columns.count - 1) + 1;
  zero(windows_, cells);
  for (Index i = 0; i < shape_.rows.taps; i++) {
    for (Index j = 0; j < shape_.columns.taps; j++)
      add(energy_ + slab_.row_tap(i) + slab_.column_tap(j), windows_, cells);
  }
}

template <class Body>
void Guard::for_each_output(const Tile& tile, Body body) const {
  for (Index i = 0; i < tile.rows; i++) {
    for (Index j = 0; j < tile.columns; j++) {
      const Index row = tile.row + i * plan_.rows.spacing, column = tile.column + j * plan_.columns.spacing;
      body(i, j, (tile.image * block_.rows.count + row) * block_.columns.count + column,
           windows_[slab_.cell(tile.image, row, column)]);
    }
  }
}

void Guard::judge() {
  sum_windows();
  std::fill_n(doubtful_.data(), block_.pixels(), false);

  // Most blocks pass as a whole, with their largest pixel everywhere and their faintest window.
  Vec largest{};
  for_each_vector(slab_.cells(),
                  [&](Index i, Index lanes) { largest = max(largest, load(energy_ + i, lanes)); });
  T peak = 0;
  for (int i = 0; i < kLanes; i++) peak = largest[i] > peak || largest[i] != largest[i] ? largest[i] : peak;
  Vec faintest = splat(std::numeric_limits<T>::max());
  for (Index image = 0; image < block_.images.count; image++) {
    for (Index row = 0; row < block_.rows.count; row++) {
      for_each_vector(slab_.cell(0, 0, block_.columns.count - 1) + 1, [&](Index cell, Index lanes) {
        const Vec window = load(windows_ + slab_.cell(image, row, 0) + cell, lanes);
        faintest = ((window < faintest) & (lane_numbers() < Int(lanes))) ? window : faintest;
      });
    }
  }
  bool sound = true;
  for (int i = 0; i < kLanes; i++) sound &= tolerable(peak * even_noise_, faintest[i]);
  if (sound) return;

  // So do most tiles of the others.
  for_each_tile(plan_, block_, [&](Index, const Tile& tile) {
    bool passes = true;
    for_each_output(tile,
                    [&](Index, Index, Index, T window) { passes &= tolerable(peak * even_noise_, window); });
    if (!passes) judge_tile(tile);
  });
}

// noise = S_rows E S_columns^T, with the schemes' spreads S and the tile's energies E summed over its pieces.
void Guard::judge_tile(const Tile& tile) {
  const Scheme &down = *plan_.rows.scheme, &across = *plan_.columns.scheme;
  const Index row_stride = slab_.cell(0, plan_.rows.spacing, 0),
              column_stride = slab_.cell(0, 0, plan_.columns.spacing);
  double mixed[kMaxPoints][kMaxPoints] = {};  // [input column][output row]
  for_each_piece_pair(plan_, [&](Piece row_piece, Piece column_piece, Index, Index) {
    const T* energy = energy_ + slab_.cell(tile.image, tile.row, tile.column) +
                      slab_.row_tap(row_piece.first_tap) + slab_.column_tap(column_piece.first_tap);
    for (int a = 0; a < down.points; a++) {
      for (int b = 0; b < across.points; b++) {
        const double cell = energy[a * row_stride + b * column_stride];
        for (int i = 0; i < kMaxPoints; i++) mixed[b][i] += down.spread[a][i] * cell;
      }
    }
  });
  double noise[kMaxPoints][kMaxPoints] = {};  // [output column][output row]
  for (int b = 0; b < across.points; b++) {
    for (Index j = 0; j < tile.columns; j++) {
      for (int i = 0; i < kMaxPoints; i++) noise[j][i] += across.spread[b][j] * mixed[b][i];
    }
  }
  for_each_output(tile, [&](Index i, Index j, Index pixel, T window) {
    if (window == 0) {
      zeros.add(pixel);
    } else if (!tolerable(T(noise[j][i]), window)) {
      doubtful_[pixel] = true;
      doubts++;
    }
  });
}

void Guard::list_repairs(const Tile& tile, bool all, PixelList& repairs) const {
  if (!all && !doubts) return;
  for_each_output(tile, [&](Index, Index, Index pixel, T) {
    if (all || doubtful_[pixel]) repairs.add(pixel);
  });
}

}  // namespace convolt::CONVOLT_TARGET
