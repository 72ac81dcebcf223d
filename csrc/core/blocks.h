// Cutting a batch of images into blocks that fit a cache.
#pragma once

#include "core/view.h"

namespace convolt {

struct Block {
  Range images, rows, columns;

  Index pixels() const { return images.count * rows.count * columns.count; }
  Shape shape(Index channels) const { return {images.count, channels, rows.count, columns.count}; }

  // This block, whose cells count from the corner of `outer`, counted as those of `outer` are.
  Block within(const Block& outer) const {
    const auto moved = [](Range inner, Range by) { return Range{by.first + inner.first, inner.count}; };
    return {moved(images, outer.images), moved(rows, outer.rows), moved(columns, outer.columns)};
  }

  template <class T>
  View<T> of(const View<T>& array, Range channels) const {
    return array.slice(kN, images).slice(kC, channels).slice(kH, rows).slice(kW, columns);
  }
};

// Pieces of `length` cells of an axis, which lie `spacing` apart. That many interleaved pieces cover a unit.
struct Interleaving {
  Index length, spacing;

  Index unit() const { return length * spacing; }
  Index count(Index cells) const { return cells / unit() * spacing + std::min(spacing, cells % unit()); }

  // The first cell of a piece, and how many of its cells there are among `cells`.
  Range piece(Index number, Index cells) const {
    if (spacing == 1) return {number * length, std::min(length, cells - number * length)};
    const Index first = number / spacing * unit() + number % spacing;
    return {first, std::min(length, ceil_div(cells - first, spacing))};
  }
};

class Blocks {
 public:
  struct Side {
    Index size = 0, unit = 1, parts = 1;

    Index units() const { return ceil_div(size, unit); }
    Index largest_units() const { return ceil_div(units(), parts); }
    Index largest() const { return largest_units() * unit; }
    Range operator[](Index i) const { return share(size, parts, i, unit); }
  };

  Blocks() = default;

  // Blocks of at most `units` cells of rows.unit by columns.unit pixels: whole images if they fit, else whole
  // rows if `min_rows` units of them fit. If they are few, they are cut to load `workers` evenly.
  Blocks(Index images, Side rows, Side columns, Index units, Index min_rows = 1, Index workers = 1)
      : images_{images}, rows_(rows), columns_(columns) {
    units = std::max<Index>(units, 1);
    const Index band = std::min({min_rows, rows.units(), units});
    columns_.parts = ceil_div(columns.units(), units / band);
    const Index width = ceil_div(columns.units(), columns_.parts);
    rows_.parts = ceil_div(rows.units(), units / width);
    const bool whole = rows_.parts * columns_.parts == 1;
    images_.parts = whole ? ceil_div(images, units / (rows.units() * width)) : images;
    if (workers > 1 && count() < 8 * workers) balance(units, workers);
  }

  Index count() const { return images_.parts * rows_.parts * columns_.parts; }
  Block largest() const { return {{0, images_.largest()}, {0, rows_.largest()}, {0, columns_.largest()}}; }

  Block operator[](Index i) const {
    const Index band = i / columns_.parts;
    return {images_[band / rows_.parts], rows_[band % rows_.parts], columns_[i % columns_.parts]};
  }

 private:
  // Tries finer cuts of the rows or the columns, and of the images.
  void balance(Index units, Index workers) {
    const auto size = [](const Blocks& b) {
      return b.images_.largest_units() * b.rows_.largest_units() * b.columns_.largest_units();
    };
    // Each block costs a little on top, rows cut apart share their borders, and columns make short runs too.
    const auto time = [&](const Blocks& b) {
      return double(ceil_div(b.count(), workers)) * (double(size(b)) * (b.columns_.parts > 1 ? 1.1
                                                                        : b.rows_.parts > 1  ? 1.03
                                                                                             : 1) +
                                                     double(units) / 32);
    };
    const Index finer = images_.size < 8 * workers ? workers : 0;  // many images balance without it
    const Blocks start = *this;
    for (Side Blocks::* const cut : {&Blocks::rows_, &Blocks::columns_}) {
      Blocks other = start;
      Side& side = other.*cut;
      for (const Index last = std::min(side.parts + finer, side.units()); side.parts <= last; side.parts++) {
        const Index fewest =
            ceil_div(images_.size, units / (other.rows_.largest_units() * other.columns_.largest_units()));
        for (Index& parts = other.images_.parts = fewest; parts <= std::min(fewest + workers, images_.size);
             parts++) {
          if (time(other) < time(*this)) *this = other;
        }
      }
    }
  }

  Side images_, rows_, columns_;
};

}  // namespace convolt
