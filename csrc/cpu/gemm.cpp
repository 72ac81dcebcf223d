// GEMM. A task packs a block of B that fits its second-level cache, and takes its rows of A past it, a few
// register tiles at a time. A is read where it lies if its rows are contiguous.
#include "core/threads.h"
#include "cpu/operations.h"
#include "cpu/staging.h"

namespace convolt::CONVOLT_TARGET {
namespace {

constexpr Index kTiny = 4096;  // multiply-adds below which only the time to get started counts
constexpr Index kThin = 4;     // with at most this many rows, B is not worth packing

constexpr Index kDepthBlock = 1536 / sizeof(T);  // a tile's rows of A stay in the first-level cache
constexpr Index kRowBlock = 16 * kTileRows;      // rows of A that are packed, or meet one panel, at a time
constexpr Index kTaskRows = 768;                 // enough to pay for packing B
constexpr Index kThinSums = 4096;                // that stay in the first-level cache
constexpr Index kThinRun = 8;  // rows of an unpacked B that are read side by side, from end to end

constexpr Index kSmallResult = 128 * 256;  // too few elements to share among many threads
constexpr Index kDeepPart = 1024;          // the least depth worth a partial sum
constexpr Index kLongestSum = 64 * 1024;   // depth beyond which partial sums are needed for accuracy
constexpr Index kMostDepthParts = 64, kPartialBytes = 4 << 20;

// Writes [panel][row][kPanel], with zeros in the spare lanes.
void pack_panels(const Matrix<const T>& b, T* to) {
  const Index whole = b.columns / kPanel, rest = b.columns % kPanel, panel = b.rows * kPanel;
  const Shape size{1, whole, b.rows, kPanel};
  copy({b.data, size, {0, kPanel * b.column_stride, b.row_stride, b.column_stride}}, c_ordered(to, size));
  if (rest % kLanes) zero(to + whole * panel, panel);
  const Matrix<T> last{to + whole * panel, b.rows, rest, kPanel, 1};
  copy(b.part({0, b.rows}, {whole * kPanel, rest}).view(), last.view());
}

// `g.b` is packed already.
void multiply_packed(const Gemm<T>& g) {
  const Index depth = g.a.columns, pitch = kMachine.odd_lines(std::min(kRowBlock, g.a.rows));
  const bool packs_a = g.a.column_stride != 1;
  const Scratch<T> packed_a(packs_a ? depth * pitch : 0);
  for_each_piece({0, g.c.rows}, kRowBlock, [&](Range block) {
    Matrix<const T> a = g.a.part(block, {0, depth});
    if (packs_a) {
      copy(a.view(), Matrix<T>{packed_a, block.count, depth, 1, pitch}.view());
      a = {packed_a, block.count, depth, 1, pitch};
    }
    for_each_piece({0, block.count}, g.c.columns <= kPanel ? kRowBlock : 4 * kTileRows, [&](Range rows) {
      const Product::Left left{a.at(rows.first, 0), a.row_stride, a.column_stride};
      const Product::Right right{g.b.data, kPanel, depth * kPanel};
      const Product::Result result{g.c.at(block.first + rows.first, 0), g.c.row_stride};
      multiply({rows.count, g.c.columns, depth, left, right, result, g.alpha, g.beta});
    });
  });
}

void multiply_blocked(const Gemm<T>& g) {
  const Range rows{0, g.c.rows};
  const Index depth_blocks = ceil_div(g.a.columns, kDepthBlock), depth = ceil_div(g.a.columns, depth_blocks);
  // Few rows use each panel at once, while it is in the first-level cache.
  const bool few_rows = rows.count <= kRowBlock && g.a.column_stride == 1;
  const Index panels = few_rows ? 1 : kMachine.fitting(l2_cache_bytes() / 2, depth * kPanel);
  const Index column_blocks = ceil_div(g.c.columns, panels * kPanel);
  const Scratch<T> packed(depth * std::min(panels * kPanel, round_up(g.c.columns, kPanel)));
  for (Index i = 0; i < depth_blocks; i++) {
    for (Index j = 0; j < column_blocks; j++) {
      const Range steps = share(g.a.columns, depth_blocks, i),
                  columns = share(g.c.columns, column_blocks, j, kPanel);
      Gemm<T> block = g.part(rows, columns, steps);
      pack_panels(block.b, packed);
      block.b.data = packed;
      if (i > 0) block.beta = 1;
      multiply_packed(block);
    }
  }
}

// sums += A B, where the columns of B are contiguous.
void add_thin_dots(const Gemm<T>& g, T* sums, Index pitch) {
  const Scratch<T> a(g.a.rows * std::min(g.a.columns, kDepthRun * kLanes));
  for_each_piece({0, g.a.columns}, kDepthRun * kLanes, [&](Range steps) {
    const View<const T> rows = g.a.part({0, g.a.rows}, steps).view();
    copy(rows, c_ordered(a.data(), rows.size));
    add_dots({g.b.columns, g.a.rows, steps.count, g.b.at(steps.first, 0), g.b.column_stride, a, steps.count,
              sums, 1, pitch});
  });
}

// sums += a B, for a vector `a` whose elements lie `step` apart, and some contiguous rows of B.
template <int Rows>
void add_scaled_rows(const T* a, Index step, const T* b, Index row_stride, Index columns, T* sums) {
  Vec factors[Rows];
  CONVOLT_UNROLL
  for (int k = 0; k < Rows; k++) factors[k] = splat(element(a + k * step));
  for_each_vector(columns, [&](Index j, Index lanes) CONVOLT_INLINE {
    Vec sum = factors[0] * load(b + j, lanes);
    CONVOLT_UNROLL
    for (int k = 1; k < Rows; k++) sum += factors[k] * load(b + k * row_stride + j, lanes);
    store(sums + j, load(sums + j) + sum);
  });
}

// sums += A B, where the rows of B are contiguous.
void add_thin_rows(const Gemm<T>& g, T* sums, Index pitch) {
  const Scratch<T> part(g.a.rows * pitch);
  for_each_piece({0, g.a.columns}, kDepthRun, [&](Range steps) {
    zero(part, g.a.rows * pitch);
    for (Index k = steps.first, count; k < steps.end(); k += count) {
      count = k + kThinRun <= steps.end() ? kThinRun : 1;
      const auto add_rows = count > 1 ? add_scaled_rows<kThinRun> : add_scaled_rows<1>;
      for (Index i = 0; i < g.a.rows; i++)
        add_rows(g.a.at(i, k), g.a.column_stride, g.b.at(k, 0), g.b.row_stride, g.b.columns,
                 part + i * pitch);
    }
    add(part, sums, g.a.rows * pitch);
  });
}

// c = alpha * sums + beta * c
void store_sums(const T* sums, Index pitch, T alpha, T beta, const Matrix<T>& c) {
  for (Index i = 0; i < c.rows; i++) {
    for (Index j = 0; j < c.columns; j++)
      *c.at(i, j) = alpha * sums[i * pitch + j] + (beta != 0 ? beta * *c.at(i, j) : 0);
  }
}

void multiply_thin(const Gemm<T>& g) {
  const Index pieces = ceil_div(g.c.rows * g.c.columns, kThinSums);
  for_each_piece({0, g.c.columns}, round_up(ceil_div(g.c.columns, pieces), kLanes), [&](Range columns) {
    const Gemm<T> part = g.part({0, g.c.rows}, columns, {0, g.a.columns});
    const Index pitch = round_up(columns.count, kLanes);
    const Scratch<T> sums(g.c.rows * pitch);
    zero(sums, g.c.rows * pitch);
    if (g.b.row_stride == 1) {
      add_thin_dots(part, sums, pitch);
    } else {
      add_thin_rows(part, sums, pitch);
    }
    store_sums(sums, pitch, g.alpha, g.beta, part.c);
  });
}

bool is_thin(const Gemm<T>& g) {
  const bool readable = g.b.row_stride == 1 || g.b.column_stride == 1;
  return g.a.rows <= kThin && readable && g.c.rows * g.c.columns * g.a.columns > kTiny;
}

// The product or its transpose: the thinner if either is thin, else the one whose result has contiguous rows.
Gemm<T> oriented(const Gemm<T>& g) {
  const Gemm<T> other{g.b.transposed(), g.a.transposed(), g.c.transposed(), g.alpha, g.beta};
  if (is_thin(other) && (!is_thin(g) || other.c.rows < g.c.rows)) return other;
  return is_thin(g) || g.c.column_stride == 1 || g.c.columns == 1 ? g : other;
}

// A small result of a deep product is the sum of parts, as many as the shape alone says.
Index depth_parts(const Gemm<T>& g) {
  const Index elements = g.c.rows * g.c.columns, depth = g.a.columns;
  // A thread streams whole rows of B faster than pieces of them.
  const Index least = is_thin(g) && g.b.row_stride != 1 && g.b.columns > 8 * kLine ? kDepthRun : kDeepPart;
  const Index room = kMachine.fitting(kPartialBytes, elements);
  const Index for_threads = elements <= kSmallResult ? std::min({depth / least, room, kMostDepthParts}) : 0;
  return std::max({for_threads / 2 * 2, std::min(depth / kLongestSum, room), Index(1)});
}

// Of the ways to cut the result into `tasks`, the number of cuts down its rows that costs a task the least.
// Packing B costs as much as a few more rows, and reading A as a few more columns.
Index row_cuts(Index rows, Index columns, Index tasks) {
  const auto cost = [&](Index down) {
    const Index width = std::min(ceil_div(ceil_div(columns, kPanel), tasks / down) * kPanel, columns);
    return (ceil_div(rows, down) + 8) * (width + kLanes / 2);
  };
  Index best = 1;
  for (Index down = 2; down <= tasks; down++) {
    if (tasks % down == 0 && cost(down) < cost(best)) best = down;
  }
  return best;
}

}  // namespace

void gemm(const Gemm<T>& problem) {
  const Gemm<T> g = oriented(problem);
  const Index m = g.c.rows, n = g.c.columns, k = g.a.columns, parts = depth_parts(g);
  const int threads = threads_for(double(m + 2 * kThin) * double(ceil_div(n, kLanes)) * double(k) / 2);
  const Index tasks = ceil_div(threads, parts), cuts = row_cuts(m, n, tasks), across = tasks / cuts;
  // Tall tasks are cut further, so that a thread that is held up does not hold up the rest.
  const Index down = cuts * (threads > 1 ? std::max<Index>(m / cuts / kTaskRows, 1) : 1);

  const Scratch<T> partials(parts > 1 ? parts * m * n : 0);
  parallel_for(parts * down * across, threads, [&](Index i) {
    const Index part = i / (down * across);
    const Gemm<T> whole = parts > 1 ? Gemm<T>{g.a, g.b, {partials + part * m * n, m, n, n, 1}, 1, 0} : g;
    const Gemm<T> task = whole.part(share(m, down, i % down), share(n, across, i / down % across, kPanel),
                                    share(k, parts, part, kLanes));
    if (!task.c.rows || !task.c.columns) return;
    if (is_thin(g)) return multiply_thin(task);
    multiply_blocked(task);
  });
  if (parts == 1) return;
  for (Index part = 1; part < parts; part++) add(partials + part * m * n, partials, m * n);
  store_sums(partials, n, g.alpha, g.beta, g.c);
}

}  // namespace convolt::CONVOLT_TARGET
