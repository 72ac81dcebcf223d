// Depthwise convolution, and groups too narrow to fill a tile of the matrix product.
//
// A thread takes a tile of outputs, and keeps the inputs under it in registers. Neighbouring threads take
// neighbouring tiles, or channels, so both layouts coalesce without shared memory.
#include "cuda/methods.cuh"
#include "cuda/operations.h"
#include "cuda/reduce.cuh"
#include "cuda/tiles.cuh"

namespace convolt::cuda {
namespace {

// A tile of outputs under a square of taps. Under dilation its outputs, like its inputs, lie that far apart.
// Patch<1, 1> serves any kernel, stride and dilation, a tap at a time.
template <int kSide, int kStride>
struct Patch {
  static constexpr int kTaps = kSide, kRows = 4, kColumns = 4 / kStride;
  using Inputs = float[(kRows - 1) * kStride + kTaps][(kColumns - 1) * kStride + kTaps];

  Tiling tiling;
  Spacing spacing;  // of the inputs

  explicit Patch(const ConvShape& shape)
      : tiling(shape, kRows, kColumns, kTaps == 1 ? Spacing{1, 1} : dilations(shape)),
        spacing(kTaps == 1 ? Spacing{stride(shape.rows), stride(shape.columns)} : dilations(shape)) {}

  // A longer one has a single output, and could make the tile's other cells wrap around into the image.
  static int stride(const Axis& axis) { return std::min(axis.stride, kLongestSide); }

  // Along either axis: the input that an output reads through a tap, in the tile and in the image.
  __device__ static constexpr int input(int output, int tap) { return output * kStride + tap; }
  __device__ static int first_input(const Axis& axis, int output, int tap) {
    return output * int(axis.stride) + tap * int(axis.dilation) - int(axis.pad);
  }
};

// The same for the input gradient of stride 2: a convolution at stride 1 of inputs that have gaps between
// them. The padding has the parity of kSide / 2. A tap that meets a gap has input -1.
template <int kSide>
struct SpreadPatch {
  static constexpr int kTaps = kSide, kRows = 4, kColumns = 4, kLead = kTaps / 2 % 2;
  using Inputs = float[(kRows + kTaps - kLead) / 2][(kColumns + kTaps - kLead) / 2];

  Tiling tiling;
  Spacing spacing{1, 1};

  explicit SpreadPatch(const ConvShape& shape) : tiling(shape, kRows, kColumns, {1, 1}) {}

  __device__ static constexpr int input(int output, int tap) {
    return (output + tap) % 2 == kLead ? (output + tap) / 2 : -1;
  }
  __device__ static int first_input(const Axis& axis, int output, int) {
    return (output - int(axis.pad) + kLead) / 2;
  }
};

template <class P>
__device__ __forceinline__ void load_inputs(const P& patch, const ConvShape& shape,
                                            const View<const float>& x, const Position& corner, int i, int j,
                                            typename P::Inputs& cells) {
  load(x,
       {corner.n, corner.c, P::first_input(shape.rows, corner.h, i),
        P::first_input(shape.columns, corner.w, j)},
       patch.spacing, cells);
}

// One input channel a group, `kSingle`, needs far fewer registers.
template <class P, bool kSingle>
void convolve(const Queue& queue, const Conv<float>& conv) {
  const P patch(conv);
  const Tiling& tiling = patch.tiling;
  const Walk tiles({conv.images, conv.y.size[kC], tiling.rows.tiles.value(), tiling.columns.tiles.value()},
                   channels_last(conv.y));
  const Divisor out_channels = conv.out_channels;
  const bool vectors = rows_are_vectors(conv.y, tiling.spacing);
  constexpr int kResident = P::kTaps == 7 ? 2 + kSingle : P::kTaps == 5 ? 3 + kSingle : 4 + 2 * kSingle;
  for_each<kResident>(queue, tiles.count, [=] __device__(Index tile) {
    Position p = tiles[tile];
    p.h = patch.tiling.rows.first_output(p.h), p.w = patch.tiling.columns.first_output(p.w);
    Index group = p.c;
    const Index filter = conv.out_channels == 1 ? 0 : out_channels.split(group);
    const int channels = kSingle ? 1 : conv.in_channels;
    const int rows = P::kTaps > 1 ? 1 : conv.rows.taps, columns = P::kTaps > 1 ? 1 : conv.columns.taps;
    float sums[P::kRows][P::kColumns] = {};
#pragma unroll 1
    for (int c = 0; c < channels; c++) {
#pragma unroll 1
      for (int top = 0; top < rows; top++) {
#pragma unroll 1
        for (int left = 0; left < columns; left++) {
          typename P::Inputs cells;
          load_inputs(patch, conv, conv.x, {p.n, group * channels + c, p.h, p.w}, top, left, cells);
          const View<const float>& filters = conv.filters.first;
          const float* taps = at(filters, filter, c, top, left) + group * conv.filters.group_stride;
          for_each_cell<P::kTaps>([&](int s, int t) {
            const float weight = __ldg(taps + (s * filters.stride[kH] + t * filters.stride[kW]));
            for_each_cell<P::kRows, P::kColumns>([&](int i, int j) {
              if (P::input(i, s) >= 0 && P::input(j, t) >= 0)
                sums[i][j] += weight * cells[P::input(i, s)][P::input(j, t)];
            });
          });
        }
      }
    }
    const float bias = conv.bias ? __ldg(conv.bias + p.c) : 0;
    for_each_cell<P::kRows, P::kColumns>([&](int i, int j) { sums[i][j] += bias; });
    store(sums, conv.y, p, patch.tiling.spacing, vectors);
  });
}

// An output is a square of a filter's taps, and its bias. Its terms are the tiles of all images.
template <class P>
struct TapSums {
  static constexpr int kTaps = P::kTaps, kValues = kTaps * kTaps + 1;

  WeightGrad<float> grad;
  P patch;
  Walk squares;  // over (channel of a group, filter, row, column)
  Divisor out_channels;

  __device__ Position locate(Index output) const { return squares[output]; }

  __device__ __forceinline__ void add(const Position& square, Index tile, float (&totals)[kValues]) const {
    const Position p = patch.tiling.corner(tile, square.c);
    const Index channel = out_channels.divide(square.c) * grad.in_channels + square.n;
    typename P::Inputs cells;
    float grads[P::kRows][P::kColumns];
    load_inputs(patch, grad, grad.x, {p.n, channel, p.h, p.w}, square.h, square.w, cells);
    load(grad.grad_y, p, patch.tiling.spacing, grads);
    // Only real outputs count: zero times infinity must not.
    for_each_inside<P::kRows, P::kColumns>(
        grad.grad_y, p, patch.tiling.spacing, [&](int i, int j, const float*) {
          for_each_cell<kTaps>([&](int s, int t) {
            totals[s * kTaps + t] += grads[i][j] * cells[P::input(i, s)][P::input(j, t)];
          });
          totals[kValues - 1] += grads[i][j];
        });
  }

  __device__ void store(const Position& square, const float (&totals)[kValues]) const {
    for_each_cell<kTaps>([&](int s, int t) {
      *at(grad.grad_weight, square.c, square.n, square.h + s, square.w + t) = totals[s * kTaps + t];
    });
    if (grad.grad_bias && !square.n && !square.h && !square.w) grad.grad_bias[square.c] = totals[kValues - 1];
  }
};

template <class P>
void sum_taps(const Queue& queue, const WeightGrad<float>& grad) {
  const P patch(grad);
  const bool last = channels_last(grad.x);
  const Walk squares({grad.in_channels, grad.groups * grad.out_channels, grad.rows.taps / P::kTaps,
                      grad.columns.taps / P::kTaps},
                     last);
  reduce(queue, TapSums<P>{grad, patch, squares, grad.out_channels},
         {squares.count, patch.tiling.count, !last, 2});
}

struct Variant {
  Index taps, stride;
  void (*single)(const Queue&, const Conv<float>&), (*conv)(const Queue&, const Conv<float>&);
  void (*weight_grad)(const Queue&, const WeightGrad<float>&);
};

template <int kTaps, int kStride, class P = Patch<kTaps, kStride>>
constexpr Variant kVariant{kTaps, kStride, convolve<P, true>, convolve<P, false>, sum_taps<P>};

Variant variant(const ConvShape& shape) {
  for (const Variant& v : {kVariant<3, 1>, kVariant<3, 2>, kVariant<5, 1>, kVariant<5, 2>, kVariant<7, 1>}) {
    const auto fits = [&](const Axis& axis) {
      return axis.taps == v.taps && axis.stride == v.stride && (v.stride == 1 || axis.dilation == 1);
    };
    if (fits(shape.rows) && fits(shape.columns)) return v;
  }
  return kVariant<1, 1>;
}

}  // namespace

// Up to 8 channels by 8, or 4 filters, a tile of the product would be mostly empty.
bool depthwise_suits(const ConvShape& shape) {
  return (shape.in_channels * shape.out_channels <= 64 || shape.out_channels <= 4) &&
         shape.in_channels * shape.taps() <= kLongestSum;
}

void depthwise_conv(const Queue& queue, const Conv<float>& conv) {
  const Variant v = variant(conv);
  (conv.in_channels == 1 ? v.single : v.conv)(queue, conv);
}

bool depthwise_spreads(const ConvShape& forward) {
  const Index taps = forward.rows.taps;
  const auto fits = [&](const Axis& axis) {
    return axis.taps == taps && axis.stride == 2 && axis.dilation == 1 && (axis.pad + taps / 2) % 2 == 0;
  };
  return (taps == 3 || taps == 5) && fits(forward.rows) && fits(forward.columns);
}

void depthwise_spread(const Queue& queue, const Conv<float>& conv) {
  conv.rows.taps == 3 ? convolve<SpreadPatch<3>, false>(queue, conv)
                      : convolve<SpreadPatch<5>, false>(queue, conv);
}

void depthwise_weight_grad(const Queue& queue, const WeightGrad<float>& grad) {
  variant(grad).weight_grad(queue, grad);
}

}  // namespace convolt::cuda
