// How one axis of any kernel maps onto a Winograd scheme.
//
// A stride splits the taps into phases, each a stride-1 filter on every stride-th input. A long filter splits
// into pieces of the scheme's length. All pieces add up in the transformed domain, as more channels would,
// and a piece that lacks its last tap needs no product at infinity. A dilation only spreads a tile's cells.
#pragma once

#include "core/problem.h"
#include "core/schemes.h"

namespace convolt {

// Calls `body(first tap, taps)` for each piece of up to `longest` taps.
template <class Body>
void split_taps(Index taps, Index stride, Index longest, Body body) {
  for (Index phase = 0; phase < std::min(stride, taps); phase++) {
    for (Index tap = phase; tap < taps; tap += stride * longest)
      body(tap, std::min(longest, stride == 1 ? taps - tap : ceil_div(taps - tap, stride)));
  }
}

struct Piece {
  Index first_tap, taps, points;

  // A single tap is its own transform at every point.
  Index filter_points() const { return taps == 1 ? 1 : points; }
};

struct Tiling {
  const Scheme* scheme = kSchemes;
  Index taps = 1, phases = 1, spacing = 1;
  Index pieces = 0, points = 0, filter_points = 0;  // over all phases

  Tiling() = default;
  Tiling(const Axis& axis, const Scheme& chosen)
      : scheme(&chosen), taps(axis.taps), phases(std::min(axis.stride, taps)), spacing(axis.dilation) {
    for_each_piece(
        [&](Piece piece) { pieces++, points += piece.points, filter_points += piece.filter_points(); });
  }

  template <class Body>
  void for_each_piece(Body body) const {
    split_taps(taps, phases, scheme->taps, [&](Index tap, Index count) {
      body(Piece{tap, count, scheme->points - (count < scheme->taps)});
    });
  }

  // The noise variance of the worst output on even data, over a direct sum's.
  double noise() const { return scheme->noise * double(pieces * scheme->taps) / double(taps); }

  Interleaving tiles() const { return {scheme->outputs, spacing}; }

  // The axis with every piece at full length, which says what the input transforms read.
  Axis filled(Axis axis) const {
    axis.taps = round_up(taps, phases * scheme->taps);
    return axis;
  }
};

}  // namespace convolt
