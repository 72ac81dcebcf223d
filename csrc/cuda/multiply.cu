// A block computes a tile of the result, and each of its threads 8x8 of that in registers. The operands pass
// through shared memory in slices of kSlice along the depth: while one slice is multiplied, the next is on
// its way.
//
// Addresses come from tables in shared memory, one for the tile's side and one for the next kTable of the
// depth, so the inner loop costs the same whatever the stride, padding, dilation and layout.
#include "cuda/multiply.cuh"

#include "cuda/operations.h"
#include "cuda/reduce.cuh"

namespace convolt::cuda {
namespace {

constexpr int kSlice = 8;              // a 32-byte sector of an operand that is contiguous along the depth
constexpr int kTable = 256;            // long enough that refilling it, which drains the pipeline, is rare
constexpr Index kShortestSplit = 128;  // of the depth: worth a partial result's trip to memory

// The row of a cell past the end of a table: with any other cell it still lies outside the image.
constexpr unsigned kNowhere = 3 * kLongestSide;

// An operand, and how a warp reads it so that its loads coalesce.
struct Source : Operand {
  bool along_depth, vectors;

  explicit Source(const Operand& operand)
      : Operand(operand),
        along_depth(depth.denser_than(outer)),
        vectors(along_depth ? in_fours(data, depth, outer, batch_stride)
                            : in_fours(data, outer, depth, batch_stride)) {}
};

template <class T>
__device__ T* address(const float* data, const Cell& p, const Cell& q) {
  return reinterpret_cast<T*>(reinterpret_cast<std::intptr_t>(data) + p.offset + q.offset);
}

// One operand's part of shared memory.
template <int kSide, int kThreads>
struct Stage {
  static constexpr int kLoads = kSide * kSlice / kThreads;  // floats for a thread, of each slice

  Cell outer[kSide], depth[kTable];
  alignas(16) float slices[2][kSlice][kSide + 4];  // the 4 spreads a transposing store over all banks

  // The tables' offsets count bytes, and those of a tile's side include its batch: an address is then one
  // sum.
  template <int kCount>
  __device__ static void fill(Cell (&table)[kCount], const Dimension& dimension, Index first, Index end,
                              Index base = 0) {
#pragma unroll 1
    for (int i = threadIdx.x; i < kCount; i += kThreads) {
      const Cell cell = first + i < end ? dimension[first + i] : Cell{0, kNowhere, 0};
      table[i] = {(base + cell.offset) * Index(sizeof(float)), cell.row, cell.column};
    }
  }

  // Calls `body(n, i, k)` for this thread's loads of `kWidth` floats: its n-th float is (i, k) of the slice.
  template <int kWidth, class Body>
  __device__ static void for_each_load(bool along_depth, Body body) {
    const unsigned own = threadIdx.x * kWidth;  // shares no bit with n * kThreads, so each divides on its own
    if (along_depth) {
#pragma unroll
      for (int n = 0; n < kLoads; n += kWidth) body(n, own / kSlice + n * kThreads / kSlice, own % kSlice);
    } else {
#pragma unroll
      for (int n = 0; n < kLoads; n += kWidth)
        body(n, own % kSide + n * kThreads % kSide, own / kSide + n * kThreads / kSide);
    }
  }

  template <class T>
  __device__ T read(const Source& source, int i, int k) const {
    const Cell p = outer[i], q = depth[k];
    const bool inside = within(p.row + q.row, source.height) & within(p.column + q.column, source.width);
    return inside ? __ldg(address<const T>(source.data, p, q)) : T{};
  }

  // From global memory to registers: the slice that starts at `first` of the table.
  __device__ void load(const Source& source, int first, float (&held)[kLoads]) const {
    if (source.vectors) {
      for_each_load<4>(source.along_depth,
                       [&](int n, int i, int k) { unpack(read<float4>(source, i, first + k), held + n); });
    } else {
      for_each_load<1>(source.along_depth,
                       [&](int n, int i, int k) { held[n] = read<float>(source, i, first + k); });
    }
  }

  // From registers to shared memory.
  __device__ void store(const Source& source, int buffer, const float (&held)[kLoads]) {
    auto& slice = slices[buffer];
    if (!source.vectors) {
      for_each_load<1>(source.along_depth, [&](int n, int i, int k) { slice[k][i] = held[n]; });
    } else if (source.along_depth) {
      for_each_load<4>(true, [&](int n, int i, int k) {
#pragma unroll
        for (int lane = 0; lane < 4; lane++) slice[k + lane][i] = held[n + lane];
      });
    } else {
      for_each_load<4>(false, [&](int n, int i, int k) { store_four(held + n, &slice[k][i]); });
    }
  }

  // A thread's eight are two fours, half a tile apart, so that a warp's vectors are neighbours and share no
  // bank.
  __device__ static int nth(int first, int n) { return first + n / 4 * (kSide / 2) + n % 4; }

  __device__ void take(int buffer, int k, int first, float (&eight)[8]) const {
#pragma unroll
    for (int n = 0; n < 8; n += 4) load_four(&slices[buffer][k][nth(first, n)], eight + n);
  }
};

// A row or a column of the result.
struct alignas(16) Line {
  Index offset;
  float bias;  // -0 changes no number
  int real;

  __device__ static Line of(const Result& c, bool is_row, Index batch, Index i, Index written_batch) {
    const Dimension& dimension = is_row ? c.rows : c.columns;
    if (i >= dimension.count) return {};
    const bool biased = c.bias.data && c.bias.by_rows == is_row;
    return {dimension[i].offset + is_row * written_batch * c.batch_stride,
            biased ? __ldg(c.bias.data + (batch * dimension.count + i)) : -0.f, true};
  }
};

// Writes the sums of `kWidth` neighbouring columns.
template <int kWidth>
__device__ void finish(const Result& c, const Line& row, const Line* columns, const float* sums) {
  if (!(row.real & columns->real)) return;
  float *to = c.data + (row.offset + columns->offset), values[kWidth];
#pragma unroll
  for (int n = 0; n < kWidth; n++) values[n] = c.alpha * sums[n] + (row.bias + columns[n].bias);
  if (c.beta != 0) {
#pragma unroll
    for (int n = 0; n < kWidth; n++) values[n] += c.beta * to[n];
  }
  if constexpr (kWidth == 4) {
    store_four(values, to);
  } else {
    *to = values[0];
  }
}

struct Job {
  Source a, b;
  Result c;  // with several splits, each writes batches of its own
  bool vector_stores;
  Divisor column_tiles, row_tiles, batches;
  Index first, end, share;  // of the depth: this launch's range, and each split's length
};

template <int kRows, int kColumns>
struct Multiply : Job {
  static constexpr int kThreads = kRows * kColumns / 64;
  static constexpr int kResident = (kThreads == 256 ? 512 : 384) / kThreads;  // 128 or 168 registers
  static constexpr int kAcross = std::min(kColumns / 8, 8);  // threads of a warp, along a row
  using StageA = Stage<kRows, kThreads>;
  using StageB = Stage<kColumns, kThreads>;

  struct Shared {
    StageA a;
    StageB b;
    Line rows[kRows], columns[kColumns];
  };

  // Shared memory serves a warp's vectors twice as fast if each is wanted by two of four neighbouring
  // threads.
  __device__ static int seat() {
    return threadIdx.x / 2 % kAcross + (threadIdx.x % 2 + threadIdx.x / (2 * kAcross) * 2) * kAcross;
  }
  __device__ static int first_row() { return seat() / kAcross % (kRows / 8) * 4; }
  __device__ static int first_column() {
    return (seat() % kAcross + seat() / (kAcross * kRows / 8) * kAcross) * 4;
  }

  __device__ void operator()(Index block, Shared& shared) const {
    const Index column = column_tiles.split(block) * kColumns, row = row_tiles.split(block) * kRows;
    Index split = block;
    const Index batch = batches.split(split), start = first + split * share;
    const int depth = min(share, end - start);
    StageA::fill(shared.a.outer, a.outer, row, a.outer.count, batch * a.batch_stride);
    StageB::fill(shared.b.outer, b.outer, column, b.outer.count, batch * b.batch_stride);
#pragma unroll 1
    for (int i = threadIdx.x; i < kRows + kColumns; i += kThreads) {
      if (i < kRows) {
        shared.rows[i] = Line::of(c, true, batch, row + i, block);
      } else {
        shared.columns[i - kRows] = Line::of(c, false, batch, column + i - kRows, block);
      }
    }

    float sums[8][8] = {};
    int done = 0;
    do {
      StageA::fill(shared.a.depth, a.depth, start + done, start + depth);
      StageB::fill(shared.b.depth, b.depth, start + done, start + depth);
      __syncthreads();
      accumulate(shared, min(depth - done, kTable), sums);
      done += kTable;
    } while (done < depth);
    vector_stores ? write<4>(shared, sums) : write<1>(shared, sums);
  }

  // Adds the products of the first `depth` cells of the tables.
  __device__ void accumulate(Shared& shared, int depth, float (&sums)[8][8]) const {
#pragma unroll 1
    for (int next = 0, buffer = 0; next < depth + kSlice; next += kSlice, buffer ^= 1) {
      float a_held[StageA::kLoads] = {}, b_held[StageB::kLoads] = {};
      if (next < depth) {
        shared.a.load(a, next, a_held);
        shared.b.load(b, next, b_held);
      }
      if (next > 0) multiply_slice(shared, buffer ^ 1, sums);
      if (next < depth) {
        shared.a.store(a, buffer, a_held);
        shared.b.store(b, buffer, b_held);
        __syncthreads();
      }
    }
  }

  __device__ static void multiply_slice(const Shared& shared, int buffer, float (&sums)[8][8]) {
#pragma unroll
    for (int k = 0; k < kSlice; k++) {
      float left[8], right[8];
      shared.a.take(buffer, k, first_row(), left);
      shared.b.take(buffer, k, first_column(), right);
#pragma unroll
      for (int i = 0; i < 8; i++) {
#pragma unroll
        for (int j = 0; j < 8; j++) sums[i][j] += left[i] * right[j];
      }
    }
  }

  template <int kWidth>
  __device__ void write(const Shared& shared, const float (&sums)[8][8]) const {
#pragma unroll
    for (int j = 0; j < 8; j += 4) {
      Line columns[4];
#pragma unroll
      for (int n = 0; n < 4; n++) columns[n] = shared.columns[StageB::nth(first_column(), j + n)];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const Line row = shared.rows[StageA::nth(first_row(), i)];
#pragma unroll
        for (int n = 0; n < 4; n += kWidth) finish<kWidth>(c, row, columns + n, &sums[i][j + n]);
      }
    }
  }
};

// The end of a product that was split along the depth.
struct SplitResult {
  static constexpr int kValues = 1;

  Result c;
  Divisor columns, rows;

  __device__ Index locate(Index output) const { return output; }
  __device__ void store(Index output, const float (&total)[1]) const {
    const Index column = columns.split(output), row = rows.split(output);
    const Line line = Line::of(c, false, output, column, output);
    finish<1>(c, Line::of(c, true, output, row, output), &line, total);
  }
};

struct Tile {
  Index rows, columns, threads;
  void (*launch)(const Queue&, Index blocks, const Job&);

  Index count(const Result& c) const {
    return ceil_div(c.rows.count, rows) * ceil_div(c.columns.count, columns);
  }

  // Instructions for one step along the depth: fetching a float takes about as many as 16 multiplications.
  double cost(const Result& c) const { return double(count(c)) * (rows * columns + 16 * (rows + columns)); }
};

template <int kRows, int kColumns>
constexpr Tile tile() {
  using Kernel = Multiply<kRows, kColumns>;
  return {kRows, kColumns, Kernel::kThreads,
          [](const Queue& queue, Index blocks, const Job& job) { launch(queue, blocks, Kernel{job}); }};
}

constexpr Tile kTiles[] = {tile<128, 128>(), tile<128, 64>(), tile<64, 128>(),
                           tile<64, 64>(),   tile<128, 32>(), tile<32, 128>()};

// Stores coalesce along the columns.
void make_columns_denser(Product& product) {
  Result& c = product.c;
  if (!c.rows.denser_than(c.columns)) return;
  std::swap(product.a, product.b);
  std::swap(c.rows, c.columns);
  c.bias.by_rows = !c.bias.by_rows;
}

void multiply_range(const Queue& queue, const Product& product, const Tile& tile, Range depth,
                    Index most_splits) {
  const Index share = round_up(std::max<Index>(ceil_div(depth.count, most_splits), 1), kSlice);
  const Index splits = std::max<Index>(ceil_div(depth.count, share), 1);
  const Index rows = product.c.rows.count, columns = product.c.columns.count,
              outputs = product.batches * rows * columns;
  const auto partials = queue.scratch<float>(splits > 1 ? splits * outputs : 0);
  const Result c =
      splits > 1 ? Result{partials.get(), {rows, columns}, {columns, 1}, rows * columns} : product.c;
  const bool vector_stores = in_fours(c.data, c.columns, c.rows, c.batch_stride);
  tile.launch(queue, splits * product.batches * tile.count(c),
              {Source(product.a), Source(product.b), c, vector_stores, ceil_div(columns, tile.columns),
               ceil_div(rows, tile.rows), product.batches, depth.first, depth.end(), share});
  if (splits > 1) add_partials(queue, SplitResult{product.c, columns, rows}, partials.get(), outputs, splits);
}

}  // namespace

// Too few tiles split the depth between blocks. A depth that is still too long to be accurate takes several
// rounds.
void multiply(const Queue& queue, Product product) {
  Result& c = product.c;
  if (!product.batches || !c.rows.count || !c.columns.count) return;
  if (product.batches == 1)
    product.a.batch_stride = product.b.batch_stride = c.batch_stride = 0;  // or it might rule out vectors
  make_columns_denser(product);
  const Tile& tile = *std::min_element(std::begin(kTiles), std::end(kTiles),
                                       [&](const Tile& p, const Tile& q) { return p.cost(c) < q.cost(c); });
  const Index depth = product.a.depth.count, threads = product.batches * tile.count(c) * tile.threads;
  const Index splits = std::max<Index>(std::min(kBusyThreads / threads, depth / kShortestSplit), 1);
  const Index rounds = std::max<Index>(ceil_div(depth, splits * kLongestSum), 1);
  for (Index round = 0; round < rounds; round++) {
    multiply_range(queue, product, tile, share(depth, rounds, round, kSlice), splits);
    c.beta = 1, c.bias = {};
  }
}

void gemm(const Queue& queue, const Gemm<float>& problem) {
  const auto operand = [](const Matrix<const float>& m) {
    return Operand{m.data, {m.rows, m.row_stride}, {m.columns, m.column_stride}};
  };
  const auto& [a, b, c, alpha, beta] = problem;
  const Result result{c.data, {c.rows, c.row_stride}, {c.columns, c.column_stride}, 0, {}, alpha, beta};
  multiply(queue, {operand(a), operand(b.transposed()), result});
}

}  // namespace convolt::cuda
