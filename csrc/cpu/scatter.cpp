// Convolution at stride 1 that multiplies first and shifts afterwards. Some input pixels meet all the taps of
// all filters in one product, and each tap's row of that is added to the outputs where it belongs.
//
// No padding is multiplied, many filters need no packing, and the taps of a few filters still fill a
// register tile. Each output takes its terms in the order of their pixels, so no cut changes its bits.
#include "cpu/methods.h"

namespace convolt::CONVOLT_TARGET {
namespace {

struct Tap {
  Index filter, row, column;
};

// The taps of some filters, in the order of their memory as far as the order of the sums allows.
struct TapList {
  const Index count;
  Scratch<Tap> taps;
  Scratch<Index> offsets;

  explicit TapList(const View<const T>& filters)
      : count(filters.size[kN] * filters.size[kH] * filters.size[kW]), taps(count), offsets(count) {
    const Index all = filters.size[kN], inner = filters.stride[kN] == 1 ? all : 1;
    const bool backwards = inner == 1 && filters.stride[kW] < 0;
    Index next = 0;
    for (Index done = 0; done < all; done += inner) {
      const Index first = backwards ? all - 1 - done : done;
      for (Index i = 0; i < filters.size[kH]; i++) {
        for (Index j = 0; j < filters.size[kW]; j++) {
          for (Index k = first; k < first + inner; k++, next++) {
            taps[next] = {k, i, j};
            offsets[next] = filters.at(k, 0, i, j) - filters.data;
          }
        }
      }
    }
  }

  // The weights of the taps that follow `taps`, if they are one run for each channel.
  Upcoming after(Range taps, const T* filters, Index step) const {
    if (taps.end() == count) return {};
    const Index last = std::min(taps.end() + taps.count, count) - 1;
    const auto [low, high] = std::minmax(offsets[taps.end()], offsets[last]);
    return high - low < 2 * taps.count ? Upcoming{filters + low, high - low + kLine, step} : Upcoming{};
  }
};

// Adds a tap's products, one for each of `pixels` in C order, to the sums of `block`.
void add_shifted(const ConvShape& shape, const Tap& tap, const T* products, const Block& pixels,
                 const Block& block, const View<T>& sums) {
  const Index top = pixels.rows.first - shape.rows.source(block.rows.first, tap.row),
              left = pixels.columns.first - shape.columns.source(block.columns.first, tap.column);
  const Range rows = inside(top, 1, pixels.rows.count, block.rows.count),
              columns = inside(left, 1, pixels.columns.count, block.columns.count);
  const Index width = pixels.columns.count, height = pixels.rows.count, pitch = sums.stride[kH];
  const T* from = products + columns.first;
  T* to = sums.at(pixels.images.first - block.images.first, tap.filter, top, left + columns.first);
  for (Index image = 0; image < pixels.images.count; image++, from += height * width, to += sums.stride[kN]) {
    // A vector would overlap the last row's store, and wait for it.
    if (columns.count <= 3) {
      for (Index w = 0; w < columns.count; w++) {
        for (Index h = rows.first; h < rows.end(); h++) to[h * pitch + w] += from[h * width + w];
      }
    } else {
      for (Index h = rows.first; h < rows.end(); h++) add(from + h * width, to + h * pitch, columns.count);
    }
  }
}

// Calls `use(taps, products)` for the listed taps, a few at a time. Vectors go along the pixels.
template <class Use>
void multiply_planes(const View<const T>& x, const T* filters, Index step, const TapList& list, Index pitch,
                     Use use) {
  const Index channels = x.size[kC], pixels = x.count() / channels;
  const Scratch<T> planes(channels * pitch), products(kScatteredTaps * pitch);
  for (Index c = 0; c < channels; c++) store(planes + c * pitch + pixels / kLanes * kLanes, Vec{});
  copy(x, {planes, x.size, {x.size[kH] * x.size[kW], pitch, x.size[kW], 1}});
  for_each_piece({0, list.count}, kScatteredTaps, [&](Range taps) {
    const Product::Left left{filters, list.offsets + taps.first, step};
    Product product{taps.count, pixels, channels, left, {planes, pitch}, {products, pitch}};
    product.upcoming[0] = list.after(taps, filters, step);
    multiply_in_runs(product, kDepthRun / 2);
    use(taps, products);
  });
}

// The same with vectors along the channels, which are adjacent in the filters.
template <class Use>
void multiply_pixels(const View<const T>& x, const T* filters, const TapList& list, Index pitch, bool streams,
                     Use use) {
  const Index channels = x.size[kC], pixels = x.count() / channels;
  const Input input(x);
  const Scratch<Index> table(pixels);
  const Scratch<T> products(list.count * pitch);
  zero(products, list.count * pitch);
  const Offsets offsets = pixel_offsets(x.size, input.view().stride, table);
  for_each_piece({0, channels}, kDotRun * kLanes, [&](Range run) {
    add_dots({pixels,
              list.count,
              run.count,
              input.view().data + run.first,
              offsets,
              filters + run.first,
              list.offsets.data(),
              products,
              1,
              pitch,
              1,
              {},
              {},
              streams});
  });
  use(Range{0, list.count}, products);
}

}  // namespace

void scatter_group(const ConvTask& task, Index group) {
  const auto& [conv, plan, packed, block, channels, number] = task;
  const Range out{group * conv.out_channels + channels.out.first, channels.out.count};
  View<const T> filters = conv.filters.group(group).slice(kN, channels.out);
  const bool reorders = plan.by_channels && !filters.channels_adjacent();
  const Scratch<T> adjacent(reorders ? filters.count() : 0);
  if (reorders) {
    const View<T> target = pixel_major(adjacent.data(), filters.size, conv.in_channels);
    copy(filters, target);
    filters = target;
  }
  const TapList list(filters);

  const Index plane = kMachine.odd_lines(block.pixels());
  const Scratch<T> planes(out.count * plane);
  const Index height = block.rows.count, width = block.columns.count;
  const View<T> sums{planes, block.shape(out.count), {height * width, plane, width, 1}};
  zero(planes, out.count * plane);

  const Block reach = conv.inputs_of(block);
  const auto side = [](Range cells) { return Blocks::Side{std::max<Index>(cells.count, 1)}; };
  const Blocks pieces(reach.images.count, side(reach.rows), side(reach.columns), plan.pixels_at_once);
  for (Index i = 0; reach.pixels() && i < pieces.count(); i++) {
    const Block pixels = pieces[i].within(reach);
    const View<const T> x = pixels.of(conv.x, piece(conv.x.size[kC], conv.in_channels, group));
    const Index pitch = kMachine.odd_lines(pixels.pixels() + 1);
    const auto add_all = [&](Range taps, const T* products) {
      for (Index t = 0; t < taps.count; t++)
        add_shifted(task.conv, list.taps[taps.first + t], products + t * pitch, pixels, task.block, sums);
    };
    plan.by_channels ? multiply_pixels(x, filters.data, list, pitch, streams_pixels(task.conv), add_all)
                     : multiply_planes(x, filters.data, filters.stride[kC], list, pitch, add_all);
  }

  const bool with_relu = early_relu(conv);
  for (Index k = 0; k < out.count && (conv.bias || with_relu); k++) {
    const T bias = conv.bias ? conv.bias[out.first + k] : 0;
    for (T *sum = sums.at(0, k), *end = sum + plane; sum < end; sum += kLanes)
      store(sum, with_relu ? relu(load(sum) + bias) : load(sum) + bias);
  }
  finish(conv, block, out.first, sums);
}

}  // namespace convolt::CONVOLT_TARGET
