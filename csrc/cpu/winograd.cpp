// Winograd convolution. With U = G g G^T and V = B^T d B, summed over the input channels and the pieces:
//
//   y = A^T [ sum U * V ] A            grad_g = G^T [ sum over tiles V * (A grad_y A^T) ] G
//
// Each elementwise product is a small matrix product over channels and tiles.
#include <optional>

#include "cpu/guard.h"
#include "cpu/methods.h"

namespace convolt::CONVOLT_TARGET {
namespace {

// The transformed inputs of a block, [chunk][term][tile][channel]. The first panel of outputs loads each
// chunk as it needs it. If no other panel follows, each chunk takes the place of the last.
struct TransformedInputs {
  const Plan& plan;
  const Index tiles, pitch, term_stride, chunks;
  Scratch<T> data;

  TransformedInputs(const Plan& plan, const Block& block, Index channels, Index outputs)
      : plan(plan),
        tiles(plan.tiles(block)),
        pitch(round_up(std::min(plan.chunk, channels), kLanes)),
        term_stride(kMachine.odd_lines(tiles * pitch)),
        chunks(outputs > kPanel ? ceil_div(channels, plan.chunk) : 1),
        data(chunks * plan.terms() * term_stride) {}

  T* chunk(Range channels) const {
    return data + channels.first / plan.chunk % chunks * plan.terms() * term_stride;
  }

  // Transforms a chunk of the channels of `x`. `inspect(inputs, width)` sees its slab.
  template <class Inspect>
  void load(const View<const T>& x, Range channels, const Block& block, const Slab& slab,
            Inspect inspect) const {
    const Index width = round_up(channels.count, kLanes);
    const Scratch<T> inputs(slab.cells() * width);
    zero_spare_lanes(inputs, slab.cells(), channels.count);
    load_pixels(x.slice(kC, channels), slab, width, inputs);
    inspect(inputs.data(), width);
    for_each_piece_pair(plan, [&](Piece down, Piece across, Index term, Index) {
      const T* first = inputs + (slab.row_tap(down.first_tap) + slab.column_tap(across.first_tap)) * width;
      Grid<const T> from{nullptr, plan.rows.scheme->points, plan.columns.scheme->points,
                         slab.cell(0, plan.rows.spacing, 0) * width,
                         slab.cell(0, 0, plan.columns.spacing) * width};
      Grid<T> to{chunk(channels) + term * term_stride, down.points, across.points,
                 across.points * term_stride, term_stride};
      for_each_tile(plan, block, [&](Index, const Tile& tile) {
        from.data = first + slab.cell(tile.image, tile.row, tile.column) * width;
        transform(kInputs, plan, from, to, width);
        to.data += pitch;
      });
    });
  }
};

// A panel of outputs, or of their gradients, in the transformed domain: [plane][tile][channel].
struct Planes {
  const Plan& plan;
  const Index width, stride;
  Scratch<T> data;

  Planes(const Plan& plan, Index tiles, Range panel)
      : plan(plan),
        width(round_up(panel.count, kLanes)),
        stride(kMachine.odd_lines(tiles * width)),
        data(plan.planes() * stride) {}

  template <class Element>
  Grid<Element> tile(Index number) const {
    const Index columns = plan.columns.scheme->points;
    return {data + number * width, plan.rows.scheme->points, columns, columns * stride, stride};
  }
};

template <class Element>
Grid<Element> outputs_of(const Plan& plan, const Tile& tile, const View<T>& array) {
  return {array.at(tile.image, 0, tile.row, tile.column), tile.rows, tile.columns,
          plan.rows.spacing * array.stride[kH], plan.columns.spacing * array.stride[kW]};
}

// Calls `body(taps, terms)` with each pair of pieces of a chunk of filters, as grids in both domains.
template <class Taps, class Points, class Body>
void for_each_filter_piece(const Plan& plan, Taps* taps, Index tap, Points* terms, Index cell, Body body) {
  const Index tap_row = plan.columns.taps * tap, term_stride = cell + kLine;
  for_each_piece_pair(plan, [&](Piece down, Piece across, Index, Index term) {
    body(Grid<Taps>{taps + down.first_tap * tap_row + across.first_tap * tap, down.taps, across.taps,
                    plan.rows.phases * tap_row, plan.columns.phases * tap},
         Grid<Points>{terms + term * term_stride, down.filter_points(), across.filter_points(),
                      across.filter_points() * term_stride, term_stride});
  });
}

void transform_taps(const Plan& plan, const T* taps, Index tap, Index cell, T* to) {
  for_each_filter_piece(plan, taps, tap, to, cell, [&](const Grid<const T>& from, const Grid<T>& terms) {
    transform(kFilters, plan, from, terms, cell);
  });
}

// The memory that a panel's results will overwrite, if it is worth fetching.
Upcoming overwritten(const ConvTask& task, const FilterChunk& chunk) {
  const Conv<T>& conv = task.conv;
  const bool streams = kMachine.has_line_vectors() && conv.past_caches && !conv.y.channels_adjacent();
  if (conv.epilogue.pool || streams) return {};
  return in_one_piece(
      task.block.of(conv.y, {chunk.group * conv.out_channels + chunk.out.first, chunk.out.count}));
}

// Adds the products of a chunk of inputs and filters to `products`, which the first chunk overwrites.
void multiply_chunk(const ConvTask& task, const FilterChunk& chunk, const Terms& order,
                    const TransformedInputs& inputs, const Planes& products) {
  const Conv<T>& conv = task.conv;
  const Plan& plan = task.plan;
  const Index width = products.width, taps = conv.taps(), terms = plan.terms(), cell = chunk.in.count * width;
  const Scratch<T> own_terms(plan.shared ? 0 : plan.filter_terms() * (cell + kLine));
  const T* filters = own_terms;
  Upcoming later;  // the filters of a later chunk, before their transform
  if (plan.shared) {
    filters = task.packed + transformed_offset(conv, plan, chunk);
  } else if (task.packed) {
    const T* compact = task.packed + packed_offset(conv, chunk, taps);
    transform_taps(plan, compact, cell, cell, own_terms);
    later = {compact + taps * cell, taps * cell};
  } else {
    transform_chunk(plan, conv.filters, chunk, own_terms);
    later = next_filters(conv, chunk);
  }
  const Upcoming results = chunk.in.end() == conv.in_channels ? overwritten(task, chunk) : Upcoming{};
  const T* const tiles = inputs.chunk(chunk.in);
  const auto inputs_of = [&](Index place) { return tiles + order[place].number * inputs.term_stride; };
  const auto filters_of = [&](Index place) { return filters + order[place].filter * (cell + kLine); };
  Product product{inputs.tiles,     width,           chunk.in.count, {nullptr, inputs.pitch, 1},
                  {nullptr, width}, {nullptr, width}};
  product.in_pairs = true;
  for (Index i = 0; i < terms; i++) {
    product.a.data = inputs_of(i);
    product.b.data = filters_of(i);
    product.c.data = products.data + order[i].plane * products.stride;
    product.beta = chunk.in.first || !order[i].first_of_plane();
    product.upcoming[0] = {filters_of(i + 1), cell};
    product.upcoming[1] =
        results.count ? results.part({i, 1}, terms) : Upcoming{inputs_of(i + 1), inputs.term_stride};
    if (later.count) {
      product.upcoming[0] = later.part({i, 1}, terms);
    } else if (plan.shared && inputs.tiles <= 3 * kTileRows) {
      // So few steps fetch a whole panel of filters only if both streams do.
      product.upcoming[0].count = cell / 2;
      product.upcoming[1] = {filters_of(i + 1) + cell / 2, cell / 2};
    }
    multiply(product);
  }
}

// Transforms a panel of a block's output gradients into `planes`. Returns their energy.
double transform_grads(const GradientRound& round, const Block& block, Range channels, const Planes& planes) {
  const GradPanel grad(round, block, channels);
  for_each_tile(planes.plan, block, [&](Index number, const Tile& tile) {
    transform(kOutputGrad, planes.plan, outputs_of<const T>(planes.plan, tile, grad.view),
              planes.tile<T>(number), planes.width);
  });
  return sum_of_squares(grad.view);
}

}  // namespace

void transform_chunk(const Plan& plan, const Filters<const T>& filters, const FilterChunk& chunk, T* to) {
  // A line between the taps keeps those that are written together in different cache sets.
  const Index cell = chunk.in.count * chunk.width();
  const Scratch<T> taps(plan.rows.taps * plan.columns.taps * (cell + kLine));
  pack_chunk(filters, chunk, taps, kLine);
  transform_taps(plan, taps, cell + kLine, cell, to);
}

void winograd_group(const ConvTask& task, Index group) {
  const Conv<T>& conv = task.conv;
  const Plan& plan = task.plan;
  const Block& block = task.block;
  const Range out = task.channels.out;
  const View<const T> x = conv.x.slice(kC, piece(conv.x.size[kC], conv.in_channels, group));
  const Slab slab = plan.tile_slab(conv, block);
  const Terms order(plan);
  Guard guard(conv, plan, block, slab);
  const TransformedInputs inputs(plan, block, conv.in_channels, out.count);

  for_each_piece(out, kPanel, [&](Range panel) {
    const Index first = group * conv.out_channels + panel.first;
    const Results results(conv, block, {first, panel.count}, panel.count % kLanes == 0);
    const View<T>& y = results.view();
    alignas(kCacheLine) T bias[kPanel] = {};
    if (conv.bias) std::copy_n(conv.bias + first, panel.count, bias);
    const Store finishing{bias, early_relu(conv)};
    PixelList repairs(block);
    {
      const Planes products(plan, inputs.tiles, panel);
      for_each_piece({0, conv.in_channels}, plan.chunk, [&](Range in) {
        if (panel.first == out.first)
          inputs.load(x, in, block, slab,
                      [&](const T* pixels, Index width) { guard.measure(pixels, width); });
        multiply_chunk(task, {group, panel, in}, order, inputs, products);
      });
      if (panel.first == out.first) guard.judge();
      for_each_tile(plan, block, [&](Index number, const Tile& tile) {
        const bool finite = transform(kOutputs, plan, products.tile<const T>(number),
                                      outputs_of<T>(plan, tile, y), products.width, &finishing);
        guard.list_repairs(tile, !finite, repairs);
      });
    }
    if (guard.zeros.count) {
      const Scratch<Index> table(block.pixels());
      const Offsets offsets = pixel_offsets(y.size, y.stride, table);
      for (Index i = 0; i < guard.zeros.count; i++) {
        T* pixel = y.data + offsets[guard.zeros.pixels[i]];
        for (Index k = 0; k < panel.count; k += kLanes)
          store(pixel + k, finishing.relu ? relu(load(bias + k)) : load(bias + k));
      }
    }
    if (repairs.count) {
      DirectBlock(conv, x, block, direct_chunk(conv, kMachine))
          .forward(conv, group, panel, nullptr, y, repairs.pixels, repairs.count);
    }
    finish(conv, block, first, y);
  });
}

// With many blocks a round, the transformed gradient of all the task's filters builds up in cache. With one,
// each chunk of it is complete at once, and is transformed back before the next one takes its place.
void winograd_round(const GradientRound& round, Index group) {
  const WeightGrad<T>& p = round.sum.problem;
  const Plan& plan = round.sum.plan;
  const Range in = round.channels.in, out = round.channels.out;
  const Index most = std::min(plan.chunk, in.count) * std::min(kPanel, round_up(out.count, kLanes));
  const Index chunk_size = plan.filter_terms() * (most + kLine),
              chunks = ceil_div(in.count, plan.chunk) * ceil_div(out.count, kPanel);
  const View<const T> x = p.x.slice(kC, {group * p.in_channels + in.first, in.count});
  const Terms order(plan);
  const bool builds_up = round.blocks.count > 1;
  const Scratch<T> sums(chunk_size * (builds_up ? chunks : 1));
  for (Index b = round.blocks.first; b < round.blocks.end(); b++) {
    const Block block = plan.blocks[b];
    const Slab slab = plan.tile_slab(p, block);
    const TransformedInputs inputs(plan, block, in.count, out.count);
    double x_energy = 0, grad_energy = 0;
    const auto measure = [&](const T* pixels, Index width) {
      x_energy += sum_of_squares(c_ordered(pixels, {1, 1, slab.cells(), width}));
    };
    T* sum = sums;
    for_each_piece(out, kPanel, [&](Range panel) {
      const Index first = group * p.out_channels + panel.first;
      const Planes grads(plan, inputs.tiles, panel);
      grad_energy += transform_grads(round, block, {first, panel.count}, grads);
      for_each_piece({0, in.count}, plan.chunk, [&](Range chunk) {
        if (panel.first == out.first) inputs.load(x, chunk, block, slab, measure);
        const T* const tiles = inputs.chunk(chunk);
        const Index width = grads.width, cell = chunk.count * width;
        Product product{chunk.count,      width,           inputs.tiles, {nullptr, 1, inputs.pitch},
                        {nullptr, width}, {nullptr, width}};
        product.twin_rows = chunk.count % 2 == 0;
        for (Index i = 0; i < plan.terms(); i++) {
          const Term term = order[i], next = order[i + 1];
          product.a.data = tiles + term.number * inputs.term_stride;
          product.b.data = grads.data + term.plane * grads.stride;
          product.c.data = sum + term.filter * (cell + kLine);
          product.beta = b > round.blocks.first || !term.first_of_filter;
          product.upcoming[0] = {tiles + next.number * inputs.term_stride, inputs.term_stride};
          product.upcoming[1] = builds_up ? Upcoming{sum + next.filter * (cell + kLine), cell}
                                          : Upcoming{grads.data + next.plane * grads.stride, grads.stride};
          multiply_in_runs(product, kWinogradChunk);
        }
        if (b + 1 == round.blocks.end()) {
          const Scratch<T> taps(p.taps() * cell);
          for_each_filter_piece<T, const T>(plan, taps, cell, sum, cell,
                                            [&](const Grid<T>& to, const Grid<const T>& from) {
                                              transform(kFilterGrad, plan, from, to, cell);
                                            });
          round.add_filters(
              tap_major(taps.data(), {panel.count, chunk.count, p.rows.taps, p.columns.taps}, width), first,
              in.first + chunk.first);
        }
        if (builds_up) sum += chunk_size;
      });
    });
    round.sum.expected_energy += x_energy / double(slab.cells()) * grad_energy * double(p.taps());
  }
}

}  // namespace convolt::CONVOLT_TARGET
