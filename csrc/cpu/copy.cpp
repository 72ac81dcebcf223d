#include "cpu/copy.h"

namespace convolt::CONVOLT_TARGET {
namespace {

constexpr Loop kNoLoop{1, 0, 0};
constexpr Index kMostSpacing = kLanes / 2;  // up to which picking elements out of vectors beats transposing
constexpr Index kLead = 8 * kLine;          // how far ahead a long run is fetched
constexpr Index kTableCells = 512;          // offsets that are worked out at a time

// `from` and `to` swap roles when scattering: see transpose_loops.
template <bool Gather, int Step, bool Whole, bool Stream = false>
CONVOLT_INLINE inline void transpose_square(T* run, Index run_stride, Index cells, T* across,
                                            const Index* offsets, Index lines) {
  if constexpr (Whole) cells = lines = kLanes;
  Vec square[kLanes];
  CONVOLT_UNROLL
  for (int i = 0; i < kLanes; i++) {
    if constexpr (Gather) {
      const T* line = run + i * run_stride;
      square[i] = i >= lines ? Vec{} : Step == 1 ? load(line, cells) : load_alternate(line, cells);
    } else {
      square[i] = i >= cells ? Vec{} : load(across + offsets[i], lines);
    }
  }
  transpose(square);
  CONVOLT_UNROLL
  for (int i = 0; i < kLanes; i++) {
    if constexpr (Stream) {
      stream(Gather ? across + offsets[i] : run + i * run_stride, square[i]);
    } else if constexpr (Gather) {
      if (i < cells) store(across + offsets[i], square[i], lines);
    } else if (i < lines) {
      Step == 1 ? store(run + i * run_stride, square[i], cells)
                : store_alternate(run + i * run_stride, square[i], cells);
    }
  }
}

// Copies between `run` (strides `from`) and `across` (strides `to`), towards `across` if Gather. loops[0] has
// stride 1 in `across`. The next `depth` loops form one run of stride Step in `run`, so that the short rows
// of a small image, or the taps of a filter, still fill the vectors.
template <bool Gather, int Step, bool Stream = false>
[[gnu::flatten]] void transpose_loops(T* run, T* across, Loops loops, int depth) {
  const Loop lines = loops[0];
  Loop inner[3] = {kNoLoop, kNoLoop, kNoLoop};
  for (int i = 0; i < depth; i++) inner[i] = std::exchange(loops[i + 1], kNoLoop);
  const Index cells = inner[0].count * inner[1].count * inner[2].count;
  // So many runs side by side are more than the processor fetches ahead by itself. Short ones fetch the next.
  const Loop outer = depth < 3 ? loops[depth + 1] : kNoLoop;
  const Index ahead = cells * Step > kLead ? kLead : outer.count > 2 ? outer.from : kLanes * lines.from;
  const auto fetch = [&](const T* square, Index height) CONVOLT_INLINE {
    if (Stream) return;
    _Pragma("GCC unroll 16") for (Index i = 0; i < height; i++, square = in_register(square + lines.from)) {
      for (Index k = 0; k < Step * kLanes; k += kLine) prefetch(square + ahead + k);
    }
  };
  Index offsets[kTableCells];
  for (Index first = 0, i = 0, j = 0, k = 0; first < cells; first += kTableCells) {
    const Index count = std::min(kTableCells, cells - first);
    for (Index filled = 0; filled < count;) {
      const Index n = std::min(count - filled, inner[0].count - i), base = j * inner[1].to + k * inner[2].to;
      for (Index m = 0; m < n; m++) offsets[filled + m] = base + (i + m) * inner[0].to;
      filled += n;
      if ((i += n) < inner[0].count) continue;
      i = 0;
      if (++j == inner[1].count) j = 0, k++;
    }
    for_each_run(loops, [&](Index from, Index to) {
      for (Index line = 0; line < lines.count; line += kLanes) {
        const Index height = std::min(kLanes, lines.count - line);
        T *start = run + from + line * lines.from + first * Step, *other = across + to + line;
        Index cell = 0;
        for (; height == kLanes && cell + kLanes <= count; cell += kLanes) {
          if (cell * Step % kLine == 0) fetch(start + cell * Step, kLanes);
          transpose_square<Gather, Step, true, Stream>(start + cell * Step, lines.from, 0, other,
                                                       offsets + cell, 0);
        }
        for (; cell < count; cell += kLanes) {
          fetch(start + cell * Step, height);
          transpose_square<Gather, Step, false>(
              start + cell * Step, lines.from, std::min(kLanes, count - cell), other, offsets + cell, height);
        }
      }
    });
  }
}

// Arranges `loops` for transpose_loops. Returns the length of the run, or 0 if the strides do not suit.
Index arrange(Loops& loops, int& depth) {
  const auto bring = [&](int place, auto suits) {
    const auto found = std::find_if(loops.begin() + place, loops.end(), suits);
    if (found != loops.end()) std::rotate(loops.begin() + place, found, found + 1);
    return found != loops.end();
  };
  if (!bring(0, [](Loop loop) { return loop.to == 1; })) return 0;
  if (!bring(1, [](Loop loop) { return loop.from == 1; }) &&
      !bring(1, [](Loop loop) { return loop.from == 2; })) {
    return 0;
  }
  Index cells = loops[1].count;
  for (depth = 1;
       depth < 3 && bring(depth + 1, [&](Loop loop) { return loop.from == cells * loops[1].from; });) {
    cells *= loops[++depth].count;
  }
  return cells;
}

// The same loops with the arrays swapped, and walked so that the first array's strides are positive.
Loops facing(Loops loops, bool swap, T*& run, T*& across) {
  for (Loop& loop : loops) {
    if (swap) std::swap(loop.from, loop.to);
    if (loop.from >= 0) continue;
    run += (loop.count - 1) * loop.from;
    across += (loop.count - 1) * loop.to;
    loop = {loop.count, -loop.from, -loop.to};
  }
  return loops;
}

// Transposes in the direction that fills the vectors better, if either
// fills them enough to beat a plain loop.
[[gnu::noinline]] bool try_transpose(const Loops& loops, T* from, T* to, bool past_caches) {
  struct Way {
    T *run, *across;
    Loops loops{};
    int depth = 0;
    double fill = 0;
  } ways[2] = {{from, to}, {to, from}};
  for (Way& way : ways) {
    way.loops = facing(loops, &way != ways, way.run, way.across);
    const Index cells = arrange(way.loops, way.depth), lines = way.loops[0].count;
    if (cells) way.fill = double(cells * lines) / double(round_up(cells, kLanes) * round_up(lines, kLanes));
  }
  if (std::max(ways[0].fill, ways[1].fill) < 0.12) return false;
  const Loop targets = ways[0].loops[1];
  const bool crowded = crowds_stores(targets.count, targets.to * Index(sizeof(T)));
  const bool gather = ways[0].fill >= ways[1].fill * (crowded ? 2 : 1);
  const Way& way = ways[!gather];
  const auto whole_vectors = [](Loop loop) { return loop.to % kLanes == 0; };
  if (past_caches && way.loops[1].from == 1 && loops[0].to == 1 && is_aligned(to) &&
      std::all_of(loops.begin() + 1, loops.end(), whole_vectors)) {
    (gather ? transpose_loops<true, 1, true> : transpose_loops<false, 1, true>)(way.run, way.across,
                                                                                way.loops, way.depth);
    finish_streaming();
    return true;
  }
  constexpr void (*kernels[2][2])(T*, T*, Loops, int) = {
      {transpose_loops<false, 1>, transpose_loops<false, 2>},
      {transpose_loops<true, 1>, transpose_loops<true, 2>}};
  kernels[gather][way.loops[1].from - 1](way.run, way.across, way.loops, way.depth);
  return true;
}

// Calls `move(source, target, place, lanes)` for each vector of each innermost run.
template <class Move>
void move_vectors(const T* from, T* to, const Loops& loops, Move move) {
  const Index count = loops[0].count;
  if (count < kLanes)  // then one mask serves all runs
    return for_each_run(loops, [=](Index i, Index j) { move(from + i, to + j, 0, count); });
  for_each_run(loops, [=](Index i, Index j) {
    for_each_vector(count, [=](Index k, Index n) { move(from + i, to + j, k, n); });
  });
}

// For runs that are contiguous in both arrays.
void copy_runs(const T* from, T* to, const Loops& loops, bool past_caches) {
  const Index count = loops[0].count;
  if (past_caches && count > 16 * kLine) {
    for_each_run(loops, [&](Index i, Index j) {
      Index k = 0;
      for (; !is_aligned(to + j + k); k++) to[j + k] = from[i + k];
      for (; k + kLanes <= count; k += kLanes) stream(to + j + k, load(from + i + k));
      store(to + j + k, load(from + i + k, count - k), count - k);
    });
    return finish_streaming();
  }
  const auto move = [](const T* a, T* b, Index k, Index n) { store(b + k, load(a + k, n), n); };
  if (count > kLead || std::max(loops[1].from, loops[1].to) < count + 2 * kLine)
    return move_vectors(from, to, loops, move);
  // Short runs with gaps between them, such as some channels of each pixel, are fetched ahead.
  constexpr Index kRunsAhead = 8;
  const Index source = kRunsAhead * loops[1].from, target = kRunsAhead * loops[1].to;
  move_vectors(from, to, loops, [=](const T* a, T* b, Index k, Index n) {
    prefetch<1>(a + source + k + n - 1), prefetch<1>(b + target + k + n - 1);
    move(a, b, k, n);
  });
}

// For sources that lie from 3 to `Step` apart.
template <int Step>
void copy_spaced(const T* from, T* to, const Loops& loops) {
  if constexpr (Step > 3) {
    if (loops[0].from < Step) return copy_spaced<Step - 1>(from, to, loops);
  }
  move_vectors(from, to, loops, [](const T* a, T* b, Index k, Index n) {
    store(b + k, load_spaced<Step>(a + Step * k, n), n);
  });
}

// Writes the pixels of a few planes, such as red, green and blue, which would leave a square mostly empty.
template <int Planes>
void interleave(const T* from, T* to, Loops loops) {
  const Index plane = loops[0].from, pixels = loops[1].count;
  loops[1] = kNoLoop;
  for_each_run(loops, [&](Index i, Index j) {
    for_each_vector(pixels, [&](Index k, Index n) CONVOLT_INLINE {
      Vec planes[4] = {};
      CONVOLT_UNROLL
      for (int c = 0; c < Planes; c++) planes[c] = load(from + i + c * plane + k, n);
      CONVOLT_UNROLL
      for (int part = 0; part < Planes; part++) {
        const IntVec places = lane_numbers() + Int(part * kLanes), channels = places % Planes;
        const IntVec lanes = places / Planes + channels % 2 * Int(kLanes);
        store(to + j + k * Planes + part * kLanes,
              channels < 2 ? pick(planes[0], planes[1], lanes) : pick(planes[2], planes[3], lanes),
              std::clamp<Index>(n * Planes - part * kLanes, 0, kLanes));
      }
    });
  });
}

}  // namespace

Loops merged_loops(const Shape& size, const Shape& from, const Shape& to) {
  Loops sorted, loops = {kNoLoop, kNoLoop, kNoLoop, kNoLoop};
  int count = 0, merged = 0;
  for (int dim = 3; dim >= 0; dim--) {
    if (size[dim] == 1) continue;
    int place = count++;
    for (; place && std::abs(sorted[place - 1].to) > std::abs(to[dim]); place--)
      sorted[place] = sorted[place - 1];
    sorted[place] = {size[dim], from[dim], to[dim]};
  }
  for (int i = 0; i < count; i++) {
    Loop& last = loops[std::max(merged - 1, 0)];
    if (merged && sorted[i].from == last.from * last.count && sorted[i].to == last.to * last.count) {
      last.count *= sorted[i].count;
    } else {
      loops[merged++] = sorted[i];
    }
  }
  return loops;
}

[[gnu::flatten]] void copy(const View<const T>& source, const View<T>& target, bool past_caches) {
  if (!target.count()) return;
  past_caches &= kMachine.has_line_vectors();
  Loops loops = merged_loops(target.size, source.stride, target.stride);
  const T* const from = source.data;
  T* const to = target.data;
  const Loop inner = loops[0];
  const auto by_vectors = [&](auto move) { move_vectors(from, to, loops, move); };
  const bool long_run = inner.count > 3;
  if (inner.from == 1 && inner.to == 1) {
    copy_runs(from, to, loops, past_caches);
  } else if (inner.from == 0 && inner.to == 1) {
    by_vectors([](const T* a, T* b, Index k, Index n) { store(b + k, splat(element(a)), n); });
  } else if (long_run && inner.from == 2 && inner.to == 1) {
    by_vectors([](const T* a, T* b, Index k, Index n) { store(b + k, load_alternate(a + 2 * k, n), n); });
  } else if (long_run && inner.from > 2 && inner.from <= kMostSpacing && inner.to == 1) {
    copy_spaced<kMostSpacing>(from, to, loops);
  } else if (long_run && inner.from == 1 && inner.to == 2) {
    by_vectors([](const T* a, T* b, Index k, Index n) { store_alternate(b + 2 * k, load(a + k, n), n); });
  } else if (inner.to == 1 && inner.count > 1 && inner.count <= std::min<Index>(kLanes / 2, 4) &&
             loops[1].from == 1 && loops[1].to == inner.count && loops[1].count >= kLanes / 2) {
    std::array{interleave<2>, interleave<3>, interleave<4>}[inner.count - 2](from, to, loops);
  } else if (target.count() < 4 * kLanes || !try_transpose(loops, const_cast<T*>(from), to, past_caches)) {
    if (!long_run && loops[1].count > inner.count) std::swap(loops[0], loops[1]);
    const Loop loop = loops[0];
    for_each_run(loops, [&](Index i, Index j) {
      for (Index k = 0; k < loop.count; k++) to[j + k * loop.to] = element(from + i + k * loop.from);
    });
  }
}

}  // namespace convolt::CONVOLT_TARGET
