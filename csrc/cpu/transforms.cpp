// A tile is transformed in two one-dimensional passes through a buffer in the first-level cache, so that each
// scheme is compiled once and not once for each partner.
#include "cpu/transforms.h"

namespace convolt::CONVOLT_TARGET {
namespace {

constexpr Index kRun = 512 / sizeof(T);  // elements of each cell that go through the buffer at a time

static_assert(kPanel <= kRun, "the output transform takes a panel's bias in one run");

template <int Id, Transform Kind>
struct Coefficients {
  static constexpr const Scheme& kScheme = kSchemes[Id];
  static constexpr bool kToPoints = Kind == kInputs || Kind == kFilters || Kind == kOutputGrad;
  static constexpr bool kOfTaps = Kind == kFilters || Kind == kFilterGrad;
  static constexpr int kPoints = kScheme.points, kPaired = (kPoints - 1) / 2 * 2;
  static constexpr int kCells = Kind == kInputs ? kPoints : kOfTaps ? kScheme.taps : kScheme.outputs;
  static constexpr SchemeMatrix kMatrix = Kind == kInputs ? kScheme.input
                                          : kOfTaps       ? kScheme.filter
                                                          : kScheme.output;
};

// Adding to -0 changes nothing, so the compiler drops that first addition.
constexpr Vec kNothing = -Vec{};

CONVOLT_INLINE inline void add_term(Vec& sum, double coefficient, Vec x) {
  if (coefficient != 0) sum += T(coefficient) * x;
}

// points = M cells. The rows of p and -p are the sum and the difference of an even and an odd part.
template <class M>
CONVOLT_INLINE inline void to_points(const Vec* cells, Vec* points) {
  CONVOLT_UNROLL
  for (int row = 0; row < M::kPoints; row++) {
    const bool paired = row < M::kPaired;
    if (paired && row % 2) continue;
    Vec parts[2] = {kNothing, kNothing};
    CONVOLT_UNROLL
    for (int i = M::kCells - 1; i >= 0; i--) add_term(parts[paired && i % 2], M::kMatrix[row][i], cells[i]);
    points[row] = parts[0] + parts[1];
    if (paired) points[row + 1] = parts[0] - parts[1];
  }
}

// cells = M^T points. Even cells need only the sum of the values at p and
// -p, odd cells only their difference.
template <class M>
CONVOLT_INLINE inline void from_points(const Vec* points, Vec* cells) {
  CONVOLT_UNROLL
  for (int i = 0; i < M::kCells; i++) {
    cells[i] = kNothing;
    CONVOLT_UNROLL
    for (int row = M::kPoints - 1; row >= 0; row--) {
      if (row >= M::kPaired) {
        add_term(cells[i], M::kMatrix[row][i], points[row]);
      } else if (row % 2 == 0) {
        add_term(cells[i], M::kMatrix[row][i],
                 i % 2 ? points[row] - points[row + 1] : points[row] + points[row + 1]);
      }
    }
  }
}

// Transforms down the rows of `from`, for each of its columns.
template <int Id, Transform Kind>
bool pass(const Grid<const T>& source, const Grid<T>& target, Index width, const Store* finishing) {
  using M = Coefficients<Id, Kind>;
  constexpr int kIn = M::kToPoints ? M::kCells : M::kPoints, kOut = M::kToPoints ? M::kPoints : M::kCells;
  const Grid<const T> from = source;
  const Grid<T> to = target;
  Vec poison{};
  const auto run = [&](bool whole, bool fetches, const T* bias, bool with_relu) CONVOLT_INLINE {
    for (Index column = 0; column < from.columns; column++) {
      const T* in = from.data + column * from.column_stride;
      T* out = to.data + column * to.column_stride;
      _Pragma("GCC unroll 1") for (Index k = 0; k < width; k += kLanes) {
        Vec x[kIn], y[kOut];
        CONVOLT_UNROLL
        for (int i = 0; i < kIn; i++)
          x[i] = whole || i < from.rows ? load(in + i * from.row_stride + k) : Vec{};
        M::kToPoints ? to_points<M>(x, y) : from_points<M>(x, y);
        const Vec shift = bias ? load(bias + k) : kNothing;
        Vec total = kNothing;
        CONVOLT_UNROLL
        for (int i = 0; i < kOut; i++) {
          total += y[i];
          if (fetches) prefetch<2>(out + i * to.row_stride + k + width);
          if (whole || i < to.rows)
            store(out + i * to.row_stride + k, with_relu ? relu(y[i] + shift) : y[i] + shift);
        }
        if (bias) poison += total * 0;
      }
    }
  };
  if (Kind == kOutputs && finishing) {
    run(false, false, finishing->bias, finishing->relu);
    return sum_lanes(poison) == 0;
  }
  if (from.rows != kIn || to.rows != kOut) {
    run(false, false, nullptr, false);
  } else if (M::kToPoints && to.row_stride > kMaxPoints * kRun) {
    // Points that lie further apart than in the buffer are dozens of streams, which are fetched ahead.
    // The next tile, or the next run of filters, is written just after this one.
    run(true, true, nullptr, false);
  } else {
    run(true, false, nullptr, false);
  }
  return true;
}

constexpr auto kPasses = []<int... Id>(std::integer_sequence<int, Id...>) {
  return std::array{std::array{&pass<Id, kInputs>, &pass<Id, kFilters>, &pass<Id, kOutputs>,
                               &pass<Id, kOutputGrad>, &pass<Id, kFilterGrad>}...};
}(std::make_integer_sequence<int, kSchemeCount>());

}  // namespace

bool transform(Transform kind, const Plan& plan, const Grid<const T>& from, const Grid<T>& to, Index width,
               const Store* store) {
  const bool of_taps = kind == kFilters || kind == kFilterGrad;
  const auto pass_of = [&](const Tiling& axis, Index cells) {
    return kPasses[of_taps && cells == 1 ? 0 : axis.scheme - kSchemes][kind];
  };
  const auto down = pass_of(plan.rows, from.rows), across = pass_of(plan.columns, from.columns);
  alignas(kCacheLine) T buffer[kMaxPoints * kMaxPoints * kRun];
  bool finite = true;
  for (Index k = 0; k < width; k += kRun) {
    const Index run = std::min(kRun, width - k), row = from.columns * run;
    down({from.data + k, from.rows, from.columns, from.row_stride, from.column_stride},
         {buffer, to.rows, from.columns, row, run}, run, nullptr);
    finite &= across({buffer, from.columns, to.rows, run, row},
                     {to.data + k, to.columns, to.rows, to.column_stride, to.row_stride}, run, store);
  }
  return finite;
}

}  // namespace convolt::CONVOLT_TARGET
