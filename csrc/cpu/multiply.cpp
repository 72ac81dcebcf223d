#include "cpu/multiply.h"

namespace convolt::CONVOLT_TARGET {
namespace {

constexpr Index kLongSum = 128;  // steps beside which it costs nothing to fetch what their sum is added to

enum Table { kNoTable, kTableOfA, kTableOfB };

struct Prefetcher {
  const char* next;
  Index step, jump;  // bytes from one step to the next, and from one tile to the next

  CONVOLT_INLINE void fetch() { prefetch(next = in_register(next + step)); }
};

// Points at every `Step`-th row from `first` on.
template <int Step = 1, class Element, int Rows>
CONVOLT_INLINE inline void point(Element* (&to)[Rows], Element* data, Offsets rows, Index first) {
  if (rows.table) {
    for_tile<Rows, 1>([&](int i, int) { to[i] = data + rows.table[first + i * Step]; });
  } else {
    data += first * rows.stride;
    for_tile<Rows, 1>([&](int i, int) { to[i] = data = in_register(i ? data + Step * rows.stride : data); });
  }
}

template <int Rows, int Vectors>
CONVOLT_INLINE inline void store_tile(const Product& p, Vec (&sums)[Rows][Vectors], Index row, Index column) {
  const Index tail = std::min(kLanes, p.columns - column - (Vectors - 1) * kLanes);
  const auto lanes = [&](int j) { return j == Vectors - 1 ? tail : kLanes; };
  const auto each = [](auto body) CONVOLT_INLINE { for_tile<Rows, Vectors>(body); };
  T* c[Rows];
  point(c, p.c.data + column, p.c.rows, row);
  if (p.alpha != 1) each([&](int i, int j) { sums[i][j] *= p.alpha; });
  if (p.beta != 0) each([&](int i, int j) { sums[i][j] += p.beta * load(c[i] + j * kLanes, lanes(j)); });
  if (p.column_bias)
    each([&](int i, int j) { sums[i][j] += load(p.column_bias + column + j * kLanes, lanes(j)); });
  if (p.row_bias) each([&](int i, int j) { sums[i][j] += p.row_bias[row + i]; });
  if (p.relu) each([&](int i, int j) { sums[i][j] = relu(sums[i][j]); });
  each([&](int i, int j) { store(c[i] + j * kLanes, sums[i][j], lanes(j)); });
}

template <Table Steps, int Rows, int Vectors>
CONVOLT_INLINE inline void sum_steps(const Product& p, const T* (&a)[Rows], const T* b,
                                     Prefetcher (&ahead)[2], Vec (&sums)[Rows][Vectors]) {
  const Index* const end =
      (Steps == kTableOfA ? p.a.steps.table : p.b.steps.table) + (Steps != kNoTable) * p.depth;
  Index k = -p.depth, a_offset = 0;
  [[maybe_unused]] Index steps[2] = {ahead[0].step, ahead[1].step};
  do {
    if constexpr (Steps == kTableOfA) a_offset = end[k];
    const T* b_row = Steps == kTableOfB ? b + end[k] : b;
    Vec from_b[Vectors];
    for_tile<1, Vectors>([&](int, int j) { from_b[j] = load(b_row + j * kLanes); });
    for_tile<Rows, Vectors>([&](int i, int j) { sums[i][j] += element(a[i] + a_offset) * from_b[j]; });
    if constexpr (Steps != kTableOfA) a_offset += p.a.steps.stride;
    if constexpr (Steps != kTableOfB) b += p.b.steps.stride;
    // Two streams are a register too many. Left to itself, GCC would keep the counter in memory instead.
    constexpr bool kSecond = Vectors > 1 && kVectorBytes == kCacheLine && Steps != kTableOfB;
    if constexpr (kSecond) {
      asm("" : "+m"(steps));
      ahead[0].step = steps[0], ahead[1].step = steps[1];
    }
    // The narrower the tile, the fewer load slots it has to spare.
    if constexpr (Vectors >= std::max(kTileVectors - 1, 2)) ahead[0].fetch();
    if constexpr (kSecond) ahead[1].fetch();
  } while (++k);
}

// A tile of one vector would load more than it multiplies. With two steps in alternate lanes, one load of `a`
// serves both halves of the columns, and a second half that is empty costs nothing.
template <Table Steps, int Halves, int Rows>
CONVOLT_INLINE inline void sum_pairs(const Product& p, const T* (&a)[Rows], const T* b,
                                     Prefetcher (&ahead)[2], Vec (&sums)[Rows][1]) {
  Vec pairs[Rows][Halves] = {};
  const auto add = [&](Vec even, Vec odd, auto from_a) CONVOLT_INLINE {
    const Vec from_b[2] = {shuffle<[](int i) { return i / 2 + i % 2 * kLanes; }>(even, odd),
                           shuffle<[](int i) { return (kLanes + i) / 2 + i % 2 * kLanes; }>(even, odd)};
    for_tile<Rows, Halves>([&](int i, int j) { pairs[i][j] += from_a(a[i]) * from_b[j]; });
  };
  const auto alternate = [](T even, T odd) { return lane_numbers() & 1 ? splat(odd) : splat(even); };
  const Index* table = p.a.steps.table;
  Index offset = 0;
  for (const T* const end = b + p.depth / 2 * 2 * kLanes; b < end; b = in_register(b + 2 * kLanes)) {
    const Vec even = in_register(load(b)), odd = in_register(load(b + kLanes));
    if (Steps == kTableOfA) offset = table[0];
    if (Steps == kNoTable || __builtin_expect(table[1] == offset + 1, true)) {
      offset = in_register(offset);
      add(even, odd, [&](const T* row) { return splat_pair(row + offset); });
    } else {
      add(even, odd, [&](const T* row) { return alternate(element(row + offset), element(row + table[1])); });
    }
    if (Steps == kTableOfA)
      table += 2;
    else
      offset += 2;
    ahead[1].fetch();
  }
  if (p.depth % 2) {
    offset = p.a.steps[p.depth - 1];
    add(load(b), Vec{}, [&](const T* row) { return alternate(element(row + offset), 0); });
  }
  for_tile<Rows, 1>([&](int i, int) {
    const Vec low = pairs[i][0], high = pairs[i][Halves - 1];
    sums[i][0] =
        shuffle<[](int j) { return 2 * j; }>(low, high) + shuffle<[](int j) { return 2 * j + 1; }>(low, high);
  });
}

// The same with two rows in alternate lanes. `a` has the first row of each two.
template <int Halves, int Twins>
CONVOLT_INLINE inline void sum_twins(const Product& p, const T* (&a)[Twins], const T* b,
                                     Prefetcher (&ahead)[2], Vec (&sums)[2 * Twins][1]) {
  Vec pairs[Twins][Halves] = {};
  Index k = 0;
  do {
    const Index offset = in_register(p.a.steps[k]);
    const Vec row = in_register(load(b));
    const Vec from_b[2] = {shuffle<[](int i) { return i / 2; }>(row, row),
                           shuffle<[](int i) { return (kLanes + i) / 2; }>(row, row)};
    for_tile<Twins, Halves>([&](int i, int j) { pairs[i][j] += splat_pair(a[i] + offset) * from_b[j]; });
    b += p.b.steps.stride;
    ahead[0].fetch();
    ahead[1].fetch();
  } while (++k < p.depth);
  for_tile<Twins, 1>([&](int i, int) {
    sums[2 * i][0] = shuffle<[](int j) { return 2 * j; }>(pairs[i][0], pairs[i][Halves - 1]);
    sums[2 * i + 1][0] = shuffle<[](int j) { return 2 * j + 1; }>(pairs[i][0], pairs[i][Halves - 1]);
  });
}

// One call for each tile leaves all registers to its loop.
template <int Rows, int Vectors, Table Steps, int PairedHalves = 0, int Height = 1>
[[gnu::flatten]] void multiply_tile(const Product& p, Index row, Index column, const T* b,
                                    Prefetcher* prefetchers) {
  if (p.c.ahead || (p.beta != 0 && p.depth >= kLongSum)) {
    T* c[Rows * Height];
    point(c, p.c.data + column + p.c.ahead, p.c.rows, row);
    // A vector may span two lines. The columns before it have met only the first.
    for_tile<Rows * Height, Vectors>([&](int i, int j) {
      if (j * kLanes % kLine == 0) prefetch<1>(c[i] + j * kLanes + kLanes - 1);
    });
  }
  const T* a[Rows];
  point<Height>(a, p.a.data, p.a.rows, row);
  Prefetcher ahead[2] = {prefetchers[0], prefetchers[1]};
  Vec sums[Rows * Height][Vectors] = {};
  if constexpr (Height == 2) {
    sum_twins<PairedHalves>(p, a, b, ahead, sums);
  } else if constexpr (PairedHalves) {
    sum_pairs<Steps, PairedHalves>(p, a, b, ahead, sums);
  } else {
    sum_steps<Steps>(p, a, b, ahead, sums);
  }
  store_tile(p, sums, row, column);
}

template <int Rows, int Columns>
[[gnu::flatten]] void add_dot_tile(const Dots& d, Index row, Index column) {
  const T* a[Rows];
  for_tile<Rows, 1>([&](int i, int) { a[i] = d.a + d.a_rows[row + i]; });
  const T* b[Columns];
  for_tile<1, Columns>([&](int, int j) { b[j] = d.b + d.b_rows[column + j]; });
  Vec sums[Rows][Columns] = {};
  for (Index run = 0; run < d.runs; run++) {
    const Index a_run = d.a_runs[run], b_run = d.b_runs[run];
    for_each_vector(d.depth, [&](Index k, Index n) CONVOLT_INLINE {
      const Index a_offset = in_register(a_run + k), b_offset = in_register(b_run + k);
      Vec from_a, from_b[Columns];
      for_tile<1, Columns>([&](int, int j) { from_b[j] = in_register(load(b[j] + b_offset, n)); });
      for_tile<Rows, Columns>([&](int i, int j) {
        if (j == 0) from_a = in_register(load(a[i] + a_offset, n));
        sums[i][j] += from_a * from_b[j];
      });
    });
  }
  // Both ways to add up the lanes give the same bits.
  constexpr int kSquares = (Rows * Columns + kLanes / 2) / kLanes;
  T totals[kSquares * kLanes + 1];
  for_tile<kSquares, 1>([&](int first, int) {
    Vec square[kLanes] = {};
    for_tile<Rows, Columns>([&](int i, int j) {
      if ((i * Columns + j) / kLanes == first) square[(i * Columns + j) % kLanes] = sums[i][j];
    });
    store(totals + first * kLanes, sum_each(square));
  });
  for_tile<Rows, 1>([&](int i, int) {
    T* const c = d.c + d.c_rows[row + i] + column * d.c_column;
    for_tile<1, Columns>([&](int, int j) {
      c[j * d.c_column] +=
          i * Columns + j < kSquares * kLanes ? totals[i * Columns + j] : sum_lanes(sums[i][j]);
    });
  });
}

// A table of `make.operator()<rows, vectors>()` for every tile, at [(vectors - 1) * Rows + rows - 1].
template <int Rows, class Make>
constexpr auto tile_table(Make make) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return std::array{make.template operator()<i % Rows + 1, i / Rows + 1>()...};
  }(std::make_integer_sequence<int, Rows * kTileVectors>());
}

constexpr int tallest_tile(Index vectors) { return vectors == kTileVectors ? kTileRows : kNarrowTileRows; }

template <Table Steps>
constexpr auto kTileKernels = tile_table<kNarrowTileRows>([]<int Rows, int Vectors> {
  return &multiply_tile<std::min(Rows, tallest_tile(Vectors)), Vectors, Steps>;
});

template <Table Steps>
constexpr auto kPairKernels = tile_table<kNarrowTileRows>([]<int Rows, int Halves> {
  constexpr int kHalves = kMachine.has_pairs() ? std::min(Halves, 2) : 0;
  return &multiply_tile<Rows, 1, Steps, kHalves>;
});

constexpr auto kTwinKernels = tile_table<kNarrowTileRows>([]<int Rows, int Halves> {
  constexpr int kHalves = kMachine.has_pairs() ? std::min(Halves, 2) : 0;
  return &multiply_tile < Rows, 1, kNoTable, kHalves, kHalves ? 2 : 1 > ;
});

constexpr int kDotRows = kTileRows - (kTileVectors < 4);
constexpr auto kDotKernels =
    tile_table<kDotRows>([]<int Rows, int Columns> { return &add_dot_tile<Rows, Columns>; });

// Rows are dealt evenly into tiles, so that no tile is too short to hide the latency of its sums.
void multiply_columns(const Product& p, Range columns, Index vectors) {
  const bool paired = p.in_pairs && kMachine.takes_pairs(p.columns, p.depth) && p.b.steps.stride == kLanes &&
                      (p.a.steps.table || p.a.steps.stride == 1);
  const bool twins = p.twin_rows && kMachine.takes_pairs(p.columns, p.depth);
  const Index rows = p.rows >> twins;
  const auto& kernels = twins             ? kTwinKernels
                        : p.a.steps.table ? (paired ? kPairKernels<kTableOfA> : kTileKernels<kTableOfA>)
                        : p.b.steps.table ? kTileKernels<kTableOfB>
                                          : (paired ? kPairKernels<kNoTable> : kTileKernels<kNoTable>);
  const auto* kernel = &kernels[(paired || twins ? 2 * p.columns > kLanes : vectors - 1) * kNarrowTileRows];
  const Index tiles = vectors == kTileVectors ? ceil_div(rows, kTileRows) : ceil_div(rows, kNarrowTileRows);
  const Index height = rows / tiles, tall_rows = rows % tiles * (height + 1) << twins;
  const Index depth = paired ? std::max<Index>(p.depth / 2, 1) : p.depth;
  Prefetcher prefetchers[2];
  for (int i = 0; i < 2; i++) {
    const auto [data, count, stride] = p.upcoming[i];
    const Index turns = tiles * ceil_div(columns.count, vectors * kLanes) * (stride ? 1 : depth);
    const Index share = count ? std::min(kCacheLine, ceil_div(count * sizeof(T), turns)) : 0,
                step = stride * Index(sizeof(T));
    prefetchers[i] = {reinterpret_cast<const char*>(count ? data : p.b.data) - step, stride ? step : share,
                      stride ? share : share * depth};
  }
  for (Index column = columns.first; column < columns.end(); column += vectors * kLanes) {
    const T* const b = p.b.data + column / kPanel * p.b.panel + column % kPanel;
    for (Index row = 0; row < p.rows;) {
      const Index count = height + (row < tall_rows);
      kernel[count - 1](p, row, column, b, prefetchers);
      for (Prefetcher& ahead : prefetchers) ahead.next += ahead.jump;
      row += count << twins;
    }
  }
}

// The processor fetches nothing ahead for a tile that jumps between rows in one page.
CONVOLT_INLINE inline void fetch_after(const Dots& d, Range rows) {
  constexpr Index kAhead = 2048;
  for (Index i = rows.first; i < rows.end(); i++) {
    const T* const row = d.a + d.a_rows[i] + d.a_runs[d.runs - 1] + kAhead;
    for (Index k = 0; k < d.depth; k += kLine) prefetch(row + k);
  }
}

}  // namespace

void multiply(const Product& p) {
  // Vectors are dealt evenly into panels too, unless `b` is packed.
  const Index vectors = ceil_div(p.columns, kLanes), panels = ceil_div(vectors, kTileVectors);
  const Index width = p.b.panel == kPanel ? ceil_div(vectors, panels) : kTileVectors;
  const Index wide = p.b.panel == kPanel ? vectors - panels * (width - 1) : vectors / width,
              split = wide * width * kLanes;
  if (wide) multiply_columns(p, {0, split}, width);
  if (split < p.columns)
    multiply_columns(p, {split, p.columns - split}, (vectors - wide * width) / (panels - wide));
}

void multiply_in_runs(Product p, Index run) {
  if (p.depth <= run) return multiply(p);
  const Product whole = p;
  const Index runs = ceil_div(p.depth, run);
  for (Index i = 0; i < runs; i++) {
    const bool last = i == runs - 1;
    const Range steps = share(whole.depth, runs, i);
    p.depth = steps.count;
    p.column_bias = last ? whole.column_bias : nullptr;
    p.row_bias = last ? whole.row_bias : nullptr;
    p.relu = last && whole.relu;
    for (int j = 0; j < 2; j++) p.upcoming[j] = whole.upcoming[j].part(steps, whole.depth);
    multiply(p);
    p.beta = 1;
    skip_steps(p.a, p.depth);
    skip_steps(p.b, p.depth);
  }
}

void add_dots(const Dots& d) {
  const Index row_tiles = ceil_div(d.rows, kDotRows), column_tiles = ceil_div(d.columns, kTileVectors);
  // The larger operand is read once.
  const bool by_rows = d.rows > d.columns;
  for (Index outer = 0; outer < (by_rows ? row_tiles : column_tiles); outer++) {
    const Range fixed = by_rows ? share(d.rows, row_tiles, outer) : share(d.columns, column_tiles, outer);
    for (Index inner = 0; inner < (by_rows ? column_tiles : row_tiles); inner++) {
      const Range rows = by_rows ? fixed : share(d.rows, row_tiles, inner),
                  columns = by_rows ? share(d.columns, column_tiles, inner) : fixed;
      if (d.streams && columns.first == 0) fetch_after(d, rows);
      kDotKernels[(columns.count - 1) * kDotRows + rows.count - 1](d, rows.first, columns.first);
    }
  }
}

}  // namespace convolt::CONVOLT_TARGET
