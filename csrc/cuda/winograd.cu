// Winograd's F(4x4, 3x3): transforms around 36 matrix products a group.
//
//   y  = A^T [sum over channels of (G g G^T) * (B^T x B)] A
//   dg = G^T [sum over tiles of (A dy A^T) * (B^T x B)] G
#include "cuda/guard.cuh"
#include "cuda/methods.cuh"
#include "cuda/planes.cuh"
#include "cuda/reduce.cuh"

namespace convolt::cuda {
namespace {

struct Channels {
  Index count, stride, group_stride;

  static Channels of(const View<const float>& image, Index count) {
    return {count, image.stride[kC], count * image.stride[kC]};
  }

  __device__ Spot operator()(Index group, Index i) const {
    return {group * group_stride + i * stride, i < count ? ~std::uint64_t() : 0};
  }
};

// The squares that start `top` rows above and `left` columns before the tiles' corners.
struct Tiles {
  Tiling tiling;
  View<const float> image;
  int top = 0, left = 0;

  __device__ Spot operator()(Index, Index tile) const {
    if (tile >= tiling.count) return {};
    Position p = tiling.corner(tile, 0);
    p.h -= top, p.w -= left;
    std::uint64_t rows = 0, columns = 0;
#pragma unroll
    for (unsigned n = 0; n < kPoints; n++) {
      rows |= std::uint64_t(within(p.h + n * tiling.spacing.rows, image.size[kH])) << n * kPoints;
      columns |= unsigned(within(p.w + n * tiling.spacing.columns, image.size[kW])) << n;
    }
    return {at(image, p.n, 0, p.h, p.w) - image.data, rows * columns};  // their outer product
  }

  Index down() const { return tiling.spacing.rows * image.stride[kH]; }
  Index across() const { return tiling.spacing.columns * image.stride[kW]; }
};

template <class T>
bool channels_denser(const View<T>& filters) {
  return std::abs(filters.stride[kC]) < std::abs(filters.stride[kN]);
}

// Where each split of the depth leaves its results: in `whole` if there is one split, or else in a dense
// array of its own.
struct Splits {
  static constexpr int kValues = 1;

  View<float> whole, first;
  Walk walk;
  Index step;

  Splits(const View<float>& whole, float* partials, Index count)
      : whole(whole), first(whole), walk(whole), step(count > 1 ? walk.count : 0) {
    if (count > 1)
      first = channels_last(whole) ? pixel_major(partials, whole.size, whole.size[kC])
                                   : c_ordered(partials, whole.size);
  }

  __device__ Position locate(Index output) const { return walk[output]; }
  __device__ void store(const Position& p, const float (&total)[1]) const {
    *at(whole, p.n, p.c, p.h, p.w) = total[0];
  }
};

// Calls `body(splits)`, and adds up what that leaves.
template <class Body>
void in_splits(const Queue& queue, const View<float>& whole, Index count, Body body) {
  const auto partials = queue.scratch<float>(count > 1 ? count * whole.count() : 0);
  const Splits splits(whole, partials.get(), count);
  body(splits);
  if (count > 1) add_partials(queue, splits, partials.get(), whole.count(), count);
}

// Writes a tile of outputs. It repairs what the guard doubts, and whatever is not finite: the tile may have
// spread it.
struct FinishOutputs {
  Conv<float> conv;
  Tiling tiling;
  const TileVerdict* verdicts;
  View<float> y;  // of the first split
  Index split_stride;
  bool along_columns, vectors;

  __device__ float direct_sum(const Portion& portion, Index image, Index filter, int h, int w) const {
    float total = 0;
#pragma unroll 1
    for (int t = 0; t < kTaps * kTaps; t++) {
      const int i = t / kTaps, j = t % kTaps;
      const int row = h + i * conv.rows.dilation - conv.rows.pad,
                column = w + j * conv.columns.dilation - conv.columns.pad;
      const bool real = within(row, conv.rows.inputs) && within(column, conv.columns.inputs);
      const float* x = at(conv.x, image, portion.group * conv.in_channels + portion.depth.first, row, column);
      const float* weight = at(conv.filters.first, filter, portion.depth.first, i, j) +
                            portion.group * conv.filters.group_stride;
      float sum = 0;
      for (int c = 0; c < int(portion.depth.count); c++)  // padding times infinity is NaN
        sum +=
            (real ? __ldg(x + c * conv.x.stride[kC]) : 0) * __ldg(weight + c * conv.filters.first.stride[kC]);
      total += sum;
    }
    return total;
  }

  __device__ __forceinline__ void operator()(const Portion& portion, Index tile, Index filter,
                                             const Square<kPoints>& planes) const {
    if (tile >= tiling.count || filter >= conv.out_channels) return;
    const Position corner = tiling.corner(tile, portion.group * conv.out_channels + filter);
    const TileVerdict verdict = verdicts[tile * conv.groups + portion.group];
    const float bias = conv.bias && !portion.depth.first ? __ldg(conv.bias + corner.c) : 0;
    Square<kOutputs> sums;
    from_points<&Scheme::output>(planes, sums);

    unsigned repairs = verdict.doubtful;
    for_each_cell<kOutputs>([&](int i, int j) { repairs |= !isfinite(sums[i][j]) << (i * kOutputs + j); });
    for (unsigned n = 0, left = repairs | verdict.zeros; left >> n; n++) {
      const int h = corner.h + n / kOutputs * tiling.spacing.rows,
                w = corner.w + n % kOutputs * tiling.spacing.columns;
      if (!(left >> n & 1) || !within(h, y.size[kH]) || !within(w, y.size[kW])) continue;
      const float sum = repairs >> n & 1 ? direct_sum(portion, corner.n, filter, h, w) : 0;
      for_each_cell<kOutputs>([&](int i, int j) { sums[i][j] = i * kOutputs + j == n ? sum : sums[i][j]; });
    }

    View<float> own = y;
    own.data += portion.split * split_stride;
    if (portion.adds)
      for_each_inside<kOutputs>(own, corner, tiling.spacing,
                                [&](int i, int j, float* cell) { sums[i][j] += *cell; });
    for_each_cell<kOutputs>([&](int i, int j) { sums[i][j] += bias; });
    store(sums, own, corner, tiling.spacing, vectors);
  }
};

struct FinishFilters {
  View<float> filters;  // of the first split
  Index split_stride, out_channels;
  bool along_columns;

  __device__ __forceinline__ void operator()(const Portion& portion, Index channel, Index filter,
                                             const Square<kPoints>& planes) const {
    if (channel >= filters.size[kC] || filter >= out_channels) return;
    Square<kTaps> taps;
    from_points<&Scheme::filter>(planes, taps);
    const auto tap = [&](int i, int j) -> float& {
      return at(filters, portion.group * out_channels + filter, channel, i, j)[portion.split * split_stride];
    };
    if (portion.adds) for_each_cell<kTaps>([&](int i, int j) { taps[i][j] += tap(i, j); });
    for_each_cell<kTaps>([&](int i, int j) { tap(i, j) = taps[i][j]; });
  }
};

PlaneGrid forward_grid(const ConvShape& shape) {
  return {shape.groups, winograd_tiling(shape).count, shape.out_channels, shape.in_channels,
          kOutputs * kOutputs};
}

}  // namespace

bool winograd_applies(const ConvShape& shape) {
  const auto fits = [](const Axis& axis) { return axis.taps == kTaps && axis.stride == 1; };
  return std::min(shape.in_channels, shape.out_channels) >= kFewestChannels && fits(shape.rows) &&
         fits(shape.columns);
}

bool winograd_pays(const ConvShape& shape) {
  constexpr double kGuard = 2;         // its two launches, in slices
  constexpr double kDirectly = 4.7e7;  // multiplications of the direct method, in the time of a slice
  return (forward_grid(shape).slices + kGuard) * kDirectly < double(shape.pixels()) * shape.weights();
}

void winograd_conv(const Queue& queue, const Conv<float>& conv) {
  const Tiling tiling = winograd_tiling(conv);
  const auto verdicts = judge_tiles(queue, conv, tiling);
  const Tiles tiles{tiling, conv.x, int(conv.rows.pad), int(conv.columns.pad)};
  const View<const float>& w = conv.filters.first;
  const Squares<kPoints, Tiles, Channels> x{
      conv.x.data,  tiles,          Channels::of(conv.x, conv.in_channels),
      tiles.down(), tiles.across(), channels_last(conv.x)};
  const Squares<kTaps, Channels, Channels> filters{
      w.data,
      {conv.out_channels, w.stride[kN], conv.filters.group_stride},
      {conv.in_channels, w.stride[kC], 0},
      w.stride[kH],
      w.stride[kW],
      channels_denser(w)};
  const PlaneGrid grid = forward_grid(conv);
  in_splits(queue, conv.y, grid.splits, [&](const Splits& splits) {
    const View<float>& y = splits.first;
    const bool vectors = rows_are_vectors(y, tiling.spacing);
    multiply_planes(queue, grid, x, filters,
                    FinishOutputs{conv, tiling, verdicts.get(), y, splits.step, channels_last(y), vectors});
  });
}

void winograd_weight_grad(const Queue& queue, const WeightGrad<float>& grad) {
  const Tiling tiling = winograd_tiling(grad);
  const Tiles inputs{tiling, grad.x, int(grad.rows.pad), int(grad.columns.pad)}, outputs{tiling, grad.grad_y};
  const Squares<kPoints, Channels, Tiles> x{grad.x.data,     Channels::of(grad.x, grad.in_channels),
                                            inputs,          inputs.down(),
                                            inputs.across(), !channels_last(grad.x)};
  const Squares<kOutputs, Channels, Tiles> grad_y{
      grad.grad_y.data, Channels::of(grad.grad_y, grad.out_channels),
      outputs,          outputs.down(),
      outputs.across(), !channels_last(grad.grad_y)};
  const PlaneGrid grid(grad.groups, grad.in_channels, grad.out_channels, tiling.count, kTaps * kTaps);
  in_splits(queue, grad.grad_weight, grid.splits, [&](const Splits& splits) {
    multiply_planes(
        queue, grid, x, grad_y,
        FinishFilters{splits.first, splits.step, grad.out_channels, !channels_denser(splits.first)});
  });

  const auto spoiled = judge_weight_grad(queue, grad);
  Queue if_spoiled = queue;
  if_spoiled.only_if = spoiled.get();
  direct_weight_grad(if_spoiled, grad);
}

}  // namespace convolt::cuda
