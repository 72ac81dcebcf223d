// Two rows of outputs from fewer products: F(2, 3) and F(2, 2) at the points 1, -1, 0 and infinity.
//
//   upper row = plus + minus + upper          lower row = plus - minus + lower
//
// Each of those four is a sum of terms, over the pieces of the kernel's rows, its columns and the channels.
// Unlike larger schemes, these are exact on small integers, and no output meets a row outside its window.
#pragma once

#include "core/tiling.h"

namespace convolt {

enum RowSum { kPlus, kMinus, kLower, kUpper, kRowSums };

constexpr int kLongestRowPiece = 3;

// (d[row] + sign * d[other]) * (weights . g), for the input rows d and the rows of taps g of one piece.
struct RowTerm {
  Index row = -1, other = 0;
  double sign = 0, weights[kLongestRowPiece] = {};
};

// By the taps of the piece, and the sum. Pieces of one tap make a direct convolution.
inline constexpr RowTerm kRowTerms[kLongestRowPiece][kRowSums] = {
    {{}, {}, {1, 0, 0, {1}}, {0, 0, 0, {1}}},
    {{1, 0, 0, {1, 1}}, {}, {2, 1, -1, {0, 1}}, {0, 1, -1, {1}}},
    {{1, 2, 1, {.5, .5, .5}}, {2, 1, -1, {.5, -.5, .5}}, {3, 1, -1, {0, 0, 1}}, {0, 2, -1, {1}}},
};

// Calls `body(sum, term, first tap of its piece)`, sum by sum. The rows of a piece lie a stride apart.
template <class Body>
void for_each_row_term(const Axis& rows, Index longest, Body body) {
  for (const RowSum sum : {kPlus, kMinus, kLower, kUpper}) {
    split_taps(rows.taps, rows.stride, longest, [&](Index tap, Index taps) {
      if (const RowTerm& term = kRowTerms[taps - 1][sum]; term.row >= 0) body(sum, term, tap);
    });
  }
}

struct RowTermCounts {
  Index all = 0, mixed = 0;  // of two input rows

  explicit RowTermCounts(const Axis& rows) {
    for_each_row_term(rows, kLongestRowPiece,
                      [&](RowSum, const RowTerm& term, Index) { all++, mixed += term.sign != 0; });
  }
};

}  // namespace convolt
