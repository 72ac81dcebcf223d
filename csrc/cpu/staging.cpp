#include "cpu/staging.h"

namespace convolt::CONVOLT_TARGET {
namespace {

// Calls `body(source, first cell of the run, rows, columns)` with the part of each run that is no padding.
template <class Body>
void for_each_slab_run(const View<const T>& x, const Slab& slab, Body body) {
  const Axis &down = slab.row_axis, &across = slab.column_axis;
  for (Index i = 0; i < slab.rows.count; i++) {
    const Index top = down.source(slab.block.rows.first, i);
    const Range rows = inside(top, down.stride, slab.rows.length, down.inputs);
    for (Index j = 0; j < slab.columns.count; j++) {
      const Index left = across.source(slab.block.columns.first, j);
      const Range columns = inside(left, across.stride, slab.columns.length, across.inputs);
      const View<const T> source =
          x.slice(kN, slab.block.images)
              .slice(kH, {top + rows.first * down.stride, rows.count}, down.stride)
              .slice(kW, {left + columns.first * across.stride, columns.count}, across.stride);
      body(source, (i * slab.columns.count + j) * slab.run_cells(), rows, columns);
    }
  }
}

View<T> slab_view(const Slab& slab, T* first, const Shape& size, Index cell_stride, Index channel_stride) {
  return {first,
          size,
          {slab.image_cells() * cell_stride, channel_stride, slab.columns.length * cell_stride, cell_stride}};
}

// `to` may be the first rows and columns of `from`, and has the same inner axis.
void pool_pairs(const View<const T>& from, const View<T>& to, bool along_channels) {
  const Index down = from.stride[kH], right = from.stride[kW];
  for (Index n = 0; n < to.size[kN]; n++) {
    for (Index c = 0; c < (along_channels ? 1 : to.size[kC]); c++) {
      for (Index h = 0; h < to.size[kH]; h++) {
        const T* in = from.at(n, c, 2 * h);
        T* out = to.at(n, c, h);
        const auto largest = [&](auto at) {
          return max(max(at(0), at(right)), max(at(down), at(down + right)));
        };
        if (!along_channels) {
          for_each_vector(to.size[kW], [&](Index w, Index lanes) {
            store(out + w, largest([&](Index i) { return load_alternate(in + 2 * w + i, lanes); }), lanes);
          });
          continue;
        }
        for (Index w = 0; w < to.size[kW]; w++, in += 2 * right, out += to.stride[kW]) {
          for_each_vector(to.size[kC], [&](Index k, Index lanes) {
            store(out + k, largest([&](Index i) { return load(in + k + i, lanes); }), lanes);
          });
        }
      }
    }
  }
}

}  // namespace

void load_pixels(const View<const T>& x, const Slab& slab, Index pitch, T* to) {
  for_each_slab_run(x, slab, [&](const View<const T>& source, Index run, Range rows, Range columns) {
    Index cleared = run;
    const auto clear_to = [&](Index cell) { zero(to + cleared * pitch, (cell - cleared) * pitch); };
    for (Index image = 0; image < source.size[kN]; image++) {
      for (Index row = rows.first; row < rows.end(); row++) {
        const Index start = run + image * slab.image_cells() + row * slab.columns.length + columns.first;
        clear_to(start);
        cleared = start + columns.count;
      }
    }
    clear_to(run + slab.run_cells());
    copy(source, slab_view(slab, to + (run + rows.first * slab.columns.length + columns.first) * pitch,
                           source.size, pitch, 1));
  });
}

void load_planes(const View<const T>& x, const Slab& slab, Index plane, T* to) {
  bool padded = false;
  for_each_slab_run(x, slab, [&](const View<const T>&, Index, Range rows, Range columns) {
    padded |= rows.count * columns.count < slab.image_cells();
  });
  const Index kept = padded ? 0 : slab.cells();
  for (Index c = 0; c < x.size[kC]; c++) zero(to + c * plane + kept, plane - kept);
  for_each_slab_run(x, slab, [&](const View<const T>& source, Index run, Range rows, Range columns) {
    copy(source,
         slab_view(slab, to + run + rows.first * slab.columns.length + columns.first, source.size, 1, plane));
  });
}

Offsets pixel_offsets(const Shape& size, const Shape& stride, Index* table) {
  const Index step = size[kW] > 1 ? stride[kW] : size[kH] > 1 ? stride[kH] : stride[kN], width = size[kW];
  if ((size[kH] == 1 || stride[kH] == step * width) &&
      (size[kN] == 1 || stride[kN] == step * width * size[kH])) {
    return step;
  }
  const Index across = stride[kW];
  Index* next = table;
  for (Index n = 0; n < size[kN]; n++) {
    for (Index h = 0; h < size[kH]; h++, next += width) {
      for (Index w = 0, offset = n * stride[kN] + h * stride[kH]; w < width; w++, offset += across)
        next[w] = offset;
    }
  }
  return table;
}

void finish(const Conv<T>& conv, const Block& block, Index first_channel, View<T> results) {
  const Epilogue<T> e = conv.epilogue;
  const auto pooled = [&](Range range) { return e.pool ? Range{range.first / 2, range.count / 2} : range; };
  const Block target{block.images, pooled(block.rows), pooled(block.columns)};
  const View<T> y = target.of(conv.y, {first_channel, results.size[kC]});
  if (e.pool) {
    const bool along_channels = results.stride[kW] != 1, same_order = y.stride[along_channels ? kC : kW] == 1;
    const View<T> maxima = same_order ? y : View<T>{results.data, y.size, results.stride};
    pool_pairs(results, maxima, along_channels);
    results = maxima;
  }
  if (!e.add && !e.gate) {
    if (results.data != y.data) copy(results, y, conv.past_caches);
    return;
  }
  // The other arrays are laid out like `y`, so a change of layout comes first.
  Loops loops = merged_loops(y.size, results.stride, y.stride);
  if (results.data != y.data && (loops[0].from != 1 || loops[0].to != 1)) {
    copy(results, y);
    results = y;
    loops = merged_loops(y.size, y.stride, y.stride);
  }
  const Index origin = y.data - conv.y.data;
  const Loop inner = loops[0];
  const auto apply = [=, from = results.data, to = y.data](Index i, Index j, Index lanes) {
    Vec value = load(from + i, lanes);
    if (e.add) value += load(e.add + origin + j, lanes);
    if (e.relu) value = relu(value);
    if (e.gate) value = load(e.gate + origin + j, lanes) <= 0 ? Vec{} : value;
    store(to + j, value, lanes);
  };
  for_each_run(loops, [&](Index i, Index j) {
    if (inner.to == 1)
      return for_each_vector(inner.count, [&](Index k, Index lanes) { apply(i + k, j + k, lanes); });
    for (Index k = 0; k < inner.count; k++) apply(i + k * inner.from, j + k * inner.to, 1);
  });
}

}  // namespace convolt::CONVOLT_TARGET
