// The Winograd transforms of one tile: any scheme down the rows, any scheme across the columns.
#pragma once

#include "core/plan.h"
#include "core/scratch.h"
#include "cpu/simd.h"

namespace convolt::CONVOLT_TARGET {

enum Transform {
  kInputs,      // B^T d B
  kFilters,     // G g G^T
  kOutputs,     // A^T m A
  kOutputGrad,  // A dy A^T
  kFilterGrad,  // G^T m G
};

// A small matrix whose cells are runs of whole vectors. It may lack its last rows and columns, which then
// read as zero and are not written.
template <class Element>
struct Grid {
  Element* data;
  Index rows, columns, row_stride, column_stride;
};

// What the output transform does to its results.
struct Store {
  const T* bias;
  bool relu;
};

// Transforms `width` elements of each cell. For kOutputs, returns whether every result is finite.
bool transform(Transform kind, const Plan& plan, const Grid<const T>& from, const Grid<T>& to, Index width,
               const Store* store = nullptr);

struct Tile {
  Index image, row, column;  // of its first output, within the block
  Index rows, columns;       // outputs that lie in the block
};

// Calls `body(number, tile)` for each tile of a block.
template <class Body>
void for_each_tile(const Plan& plan, const Block& block, Body body) {
  const Interleaving down = plan.rows.tiles(), across = plan.columns.tiles();
  const Index height = down.count(block.rows.count), width = across.count(block.columns.count);
  for (Index image = 0, number = 0; image < block.images.count; image++) {
    for (Index i = 0; i < height; i++) {
      const Range rows = down.piece(i, block.rows.count);
      for (Index j = 0; j < width; j++) {
        const Range columns = across.piece(j, block.columns.count);
        body(number++, Tile{image, rows.first, columns.first, rows.count, columns.count});
      }
    }
  }
}

// Calls `body(row piece, column piece, first term, first filter term)`. A pair of pieces has a term for each
// pair of its points.
template <class Body>
void for_each_piece_pair(const Plan& plan, Body body) {
  Index term = 0, filter = 0;
  plan.rows.for_each_piece([&](Piece down) {
    plan.columns.for_each_piece([&](Piece across) {
      body(down, across, term, filter);
      term += down.points * across.points;
      filter += down.filter_points() * across.filter_points();
    });
  });
}

struct Term {
  Index plane, number;  // the plane, of its pair of points, is where its products add up
  Index filter;
  bool first_of_filter = true;

  bool first_of_plane() const { return number == plane; }
  auto operator<=>(const Term&) const = default;
};

// All terms plane by plane, so that a plane stays in cache while it is needed, and then one past the end.
struct Terms : Scratch<Term> {
  explicit Terms(const Plan& plan) : Scratch(plan.terms() + 1) {
    for_each_piece_pair(plan, [&](Piece down, Piece across, Index number, Index filter) {
      for (Index i = 0; i < down.points; i++) {
        for (Index j = 0; j < across.points; j++, number++) {
          const Index row = down.taps > 1 ? i : 0, column = across.taps > 1 ? j : 0;
          data()[number] = {i * plan.columns.scheme->points + j, number,
                            filter + row * across.filter_points() + column, row == i && column == j};
        }
      }
    });
    if (plan.terms() > plan.planes()) std::sort(data(), data() + plan.terms());
    data()[plan.terms()] = {0, plan.terms(), plan.filter_terms()};
  }
};

}  // namespace convolt::CONVOLT_TARGET
