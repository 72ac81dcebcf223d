// The 36 matrix products of Winograd's method, fused with its transforms: no term ever leaves the chip.
//
// A block computes 32x32 sums in each of the planes. For each slice of the depth a thread transforms one
// square of each operand into shared memory, and fetches the next two while it multiplies. At the end the
// sums pass through shared memory, so that a thread gets all the planes of one and can transform them back.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/winograd.cuh"

namespace convolt::cuda {

// The part of a square's address that one index decides, and a bit for each cell that the index allows.
struct alignas(16) Spot {
  Index offset;
  std::uint64_t inside;
};

// Square (i, k) lies at the sum of the spots `outer(group, i)` and `depth(group, k)`.
template <int kCells, class Outer, class Depth>
struct Squares {
  static constexpr int kSide = kCells;

  const float* data;
  Outer outer;
  Depth depth;
  Index down, across;  // from cell to cell
  bool along_depth;    // neighbouring threads should take neighbouring k, not neighbouring i
};

// A block's part of the work: some of the sums, over some of the depth.
struct Portion {
  Index group, split;
  Range depth;
  bool adds;  // to what an earlier portion of the same block has stored
};

// How the products are dealt to blocks, of which a multiprocessor holds one.
struct PlaneGrid {
  static constexpr int kSide = 32, kSlice = 8;

  Divisor column_blocks, row_blocks, groups;
  Index depth, share = 0, splits = 0;
  double slices = INFINITY;  // the time, in units of one slice

  // A sum leaves `floats` results. Too few blocks, or a last wave of few, split the depth.
  PlaneGrid(Index groups, Index rows, Index columns, Index depth, Index floats)
      : column_blocks(ceil_div(columns, kSide)),
        row_blocks(ceil_div(rows, kSide)),
        groups(groups),
        depth(depth) {
    constexpr double kStartAndEnd = 1.5, kLaunch = 2, kFloatsASlice = 1e6;
    const Index blocks = groups * row_blocks.value() * column_blocks.value();
    for (Index waves = 0; waves <= 4; waves++) {
      const Index length =
          round_up(ceil_div(depth, std::max<Index>(waves * kMultiprocessors / blocks, 1)), kSlice);
      const Index count = ceil_div(depth, length);
      const double time = ceil_div(count * blocks, kMultiprocessors) * (length / kSlice + kStartAndEnd) +
                          (count > 1) * (kLaunch + count * floats * groups * rows * columns / kFloatsASlice);
      if (time < slices) slices = time, share = length, splits = count;
    }
  }

  Index blocks() const { return splits * groups.value() * row_blocks.value() * column_blocks.value(); }
};

// `Finish` has `along_columns`, like an operand's `along_depth`, and takes (portion, row, column, planes).
template <class A, class B, class Finish>
struct MultiplyPlanes {
  static constexpr int kSide = PlaneGrid::kSide, kSlice = PlaneGrid::kSlice;
  static constexpr int kThreads = kSide * kSlice, kResident = 1;
  static constexpr int kRun =
      kThreads;  // of the depth, summed at once: the transforms amplify rounding errors
  static constexpr int kPitch = kSide + 4;  // spreads a warp's cells over all banks, in either order

  using Terms = float[kPlanes][kSlice * kPitch + 16];  // the 16 keeps neighbouring planes in different banks
  struct Shared {
    Spot outer[2][kSide], depth[2][kRun];
    union {
      Terms terms[2];
      float sums[kPlanes][kSide / 2][kPitch];  // half the columns
    };
  };

  // A thread's sums in one plane. Its rows and its columns come in fours, spread evenly over the side.
  template <int kRows, int kColumns>
  struct Sums {
    int plane, row, column;
    float values[kColumns][kRows] = {};

    template <int kCount>
    __device__ static int nth(int n) {
      return n / 4 * (4 * kSide / kCount) + n % 4;
    }

    __device__ __forceinline__ void add(const Shared& shared, int k) {
      float left[kRows], right[kColumns];
#pragma unroll
      for (int n = 0; n < kRows; n += 4)
        load_four(&shared.terms[0][plane][k * kPitch + row + nth<kRows>(n)], left + n);
#pragma unroll
      for (int n = 0; n < kColumns; n += 4)
        load_four(&shared.terms[1][plane][k * kPitch + column + nth<kColumns>(n)], right + n);
      for_each_cell<kColumns, kRows>([&](int j, int i) { values[j][i] += left[i] * right[j]; });
    }

    __device__ __forceinline__ void put(Shared& shared, int half) const {
      for_each_cell<kColumns, kRows / 4>([&](int j, int four) {
        const int own = column + nth<kColumns>(j);
        if ((kColumns > 4 ? 2 * j / kColumns : 2 * own / kSide) == half)
          store_four(values[j] + 4 * four,
                     &shared.sums[plane][own - half * kSide / 2][row + nth<kRows>(4 * four)]);
      });
    }
  };

  // One of kSide by kSlice places.
  struct Seat {
    int i, k;
    __device__ explicit Seat(bool along_k)
        : i(along_k ? threadIdx.x / kSlice : threadIdx.x % kSide),
          k(along_k ? threadIdx.x % kSlice : threadIdx.x / kSide) {}
  };

  // A thread's square of one operand, on its way from global to shared memory.
  template <class Source, int kWhich>
  struct Fetch {
    const Source& source;
    const float* first;
    std::uint64_t inside;
    Square<Source::kSide> cells;

    __device__ __forceinline__ void aim(const Shared& shared, int slice, int depth) {
      const Seat seat(source.along_depth);
      const Spot p = shared.outer[kWhich][seat.i], q = shared.depth[kWhich][(slice + seat.k) % kRun];
      first = source.data + (p.offset + q.offset), inside = slice < depth ? p.inside & q.inside : 0;
    }

    __device__ __forceinline__ void load_row(int i) {
      if (i < 0 || i >= Source::kSide) return;
      const float* cell = first;
#pragma unroll
      for (int j = 0; j < Source::kSide; j++, cell += source.across)
        cells[i][j] = inside >> (i * kPoints + j) & 1 ? __ldg(cell) : 0;
      first += source.down;
    }

    __device__ __forceinline__ void store(Shared& shared) const {
      const Seat seat(source.along_depth);
      Square<kPoints> terms;
      to_points(cells, terms);
      for_each_cell<kPoints>([&](int i, int j) {
        shared.terms[kWhich][i * kPoints + j][seat.k * kPitch + seat.i] = terms[i][j];
      });
    }
  };

  A a;
  B b;
  Finish finish;
  PlaneGrid grid;

  __device__ void operator()(Index block, Shared& shared) const {
    const Index column = grid.column_blocks.split(block) * kSide, row = grid.row_blocks.split(block) * kSide;
    const Index group = grid.groups.split(block), start = block * grid.share;
    const Index end = min(start + grid.share, grid.depth);
    const int thread = threadIdx.x;
    if (thread < kSide) {
      shared.outer[0][thread] = a.outer(group, row + thread);
      shared.outer[1][thread] = b.outer(group, column + thread);
    }
    for (Index first = start; first < end; first += kRun) {
      const int depth = min(end - first, Index(kRun));
      shared.depth[0][thread] = a.depth(group, first + thread);
      shared.depth[1][thread] = b.depth(group, first + thread);
      __syncthreads();

      // Eight threads share each of 32 planes, and 64 each of the last four. Shared memory serves a warp's
      // vectors twice as fast if each is wanted by two of four neighbouring threads.
      Sums<8, 16> most{thread / 8, thread / 2 % 4 * 4, thread % 2 * 4};
      Sums<4, 4> rest{32 + thread / 64, thread / 2 % 8 * 4, (thread % 2 + thread / 16 % 4 * 2) * 4};
      accumulate(shared, depth, most, rest);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        __syncthreads();
        most.put(shared, half);
        rest.put(shared, half);
        __syncthreads();
        write(shared, {group, block, {first, depth}, first > start}, row, column + half * kSide / 2);
      }
    }
  }

  __device__ __forceinline__ void accumulate(Shared& shared, int depth, Sums<8, 16>& most,
                                             Sums<4, 4>& rest) const {
    Fetch<A, 0> left{a};
    Fetch<B, 1> right{b};
    const auto fetch = [&](int slice, auto meanwhile) {
      left.aim(shared, slice, depth);
      right.aim(shared, slice, depth);
#pragma unroll
      for (int k = 0; k < kSlice; k++) {
        left.load_row(k);
        right.load_row(k + B::kSide - A::kSide);
        meanwhile(k);
      }
    };
    fetch(0, [](int) {});
#pragma unroll 1
    for (int slice = 0; slice < depth; slice += kSlice) {
      if (slice) __syncthreads();
      left.store(shared);
      right.store(shared);
      __syncthreads();
      fetch(slice + kSlice, [&](int k) { most.add(shared, k), rest.add(shared, k); });
    }
  }

  __device__ __forceinline__ void write(const Shared& shared, const Portion& portion, Index row,
                                        Index column) const {
    const Seat seat(finish.along_columns);
#pragma unroll 1
    for (int k = seat.k; k < kSide / 2; k += kSlice) {
      Square<kPoints> planes;
      for_each_cell<kPoints>([&](int i, int j) { planes[i][j] = shared.sums[i * kPoints + j][k][seat.i]; });
      finish(portion, row + seat.i, column + k, planes);
    }
  }
};

template <class A, class B, class Finish>
void multiply_planes(const Queue& queue, const PlaneGrid& grid, const A& a, const B& b,
                     const Finish& finish) {
  launch(queue, grid.blocks(), MultiplyPlanes<A, B, Finish>{a, b, finish, grid});
}

}  // namespace convolt::cuda
