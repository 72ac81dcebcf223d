// Pooling. C-ordered arrays are walked along the width if their rows are long and their windows narrow, and
// otherwise transposed block by block, with the planes of all images for channels.
#include <atomic>
#include <bit>

#include "core/threads.h"
#include "cpu/operations.h"
#include "cpu/staging.h"
#include "cpu/windows.h"

namespace convolt::CONVOLT_TARGET {
namespace {

constexpr Index kLongWindow = 512;  // cells beyond which pieces of rows are added up in doubles

constexpr Index kAhead = 1024;  // elements by which a gradient's memory is fetched before it is written

constexpr T kLowest = -std::numeric_limits<T>::infinity();

typedef double WideVec __attribute__((vector_size(kLanes * sizeof(double))));

struct PoolTask {
  View<const T> x;  // the task's images and channels
  View<T> y;        // the task's block
  Block block;
  bool along_width;
  bool cold;  // whether the larger array is likely to come from memory

  // Scratch or `array` itself, in the order of the walk.
  struct Buffer {
    Scratch<T> scratch;
    View<T> view;

    Buffer(const PoolTask& task, const Shape& size, const View<T>* array = nullptr)
        : scratch(array ? 0
                        : size[kN] * size[kH] * size[kW] *
                              (task.along_width ? size[kC] : kMachine.pitch(size[kC]))),
          view(array              ? *array
               : task.along_width ? c_ordered(scratch.data(), size)
                                  : pixel_major(scratch.data(), size, kMachine.pitch(size[kC]))) {}
  };

  View<const T> inputs(const Windows& rows, const Windows& columns) const {
    return x.slice(kH, rows.reach).slice(kW, columns.reach);
  }

  // Calls `body(outputs, results)` for all windows of `from`, and puts the results into `y`.
  template <class Body>
  void walk(const View<const T>& from, const Windows& rows, const Windows& columns, Body body) const {
    const Buffer results(*this, y.size, along_width || y.channels_adjacent() ? &y : nullptr);
    const auto bound = [body, to = results.view](const auto& outputs) CONVOLT_INLINE { body(outputs, to); };
    if (along_width) return walk_rows(from, rows, columns, bound);
    walk_pixels(Input(from).view(), rows, columns, cold, bound);
    if (results.view.data != y.data) copy(results.view, y);
  }
};

template <class Element>
View<Element> planes_as_channels(View<Element> array) {
  if (array.size[kC] == 1) array.stride[kC] = array.stride[kN];
  array.size[kC] *= std::exchange(array.size[kN], 1);
  return array;
}

template <class Element>
bool evenly_spaced_planes(const View<Element>& array) {
  return array.size[kC] == 1 ||
         (!array.channels_adjacent() && array.stride[kN] == array.size[kC] * array.stride[kC]);
}

enum class Pooling { kValues, kValuesAndIndices, kAverageGrad };

// Runs `body(task)` in parallel. The axes need only bound the reach of a block.
template <class Body>
void run_pooling(View<const T> x, View<T> y, const Axis& rows, const Axis& columns, Pooling kind, Body body) {
  const bool cold =
      outgrows_caches(std::max(x.count(), y.count()) * sizeof(T) * (kind == Pooling::kValues ? 1 : 2));
  if (evenly_spaced_planes(x) && evenly_spaced_planes(y))
    x = planes_as_channels(x), y = planes_as_channels(y);
  const bool along_width = x.stride[kW] == 1 && y.stride[kW] == 1 && y.size[kW] >= kLanes / 4 &&
                           rows.taps <= 4 * kWidestWindow && columns.reach({0, 1}).count <= kWidestWindow &&
                           columns.stride <= 4;
  Plan plan;
  plan.threads = threads_for(double(y.count() / y.size[kC] * ceil_div(y.size[kC], kLanes)) *
                             double(rows.taps * columns.taps + 2) * 3);
  const ConvShape shape{y.size[kN], y.size[kC], 1, 1, rows, columns};
  const bool transposes = !x.channels_adjacent() || !y.channels_adjacent();
  plan.staged = kind == Pooling::kAverageGrad || transposes;
  if (along_width) {
    cut_planewise(plan, shape, kTogether);
  } else {
    cut_channelwise(plan, shape, transposes ? 1 : kWholePixels, 1, plan.threads, kMachine);
  }
  spread(plan, plan.groups, plan.blocks.count());
  const Index blocks = plan.blocks.count();
  parallel_for(blocks * plan.groups.parts, plan.threads, [&](Index i) {
    const Block block = plan.blocks[i % blocks];
    const Range channels = plan.groups[i / blocks];
    body(PoolTask{x.slice(kN, block.images).slice(kC, channels), block.of(y, channels), block, along_width,
                  cold});
  });
}

// `found` holds the indices as integers of T's size, counted from `origin`, and goes through T's copy.
void store_indices(View<T> found, Index origin, const View<std::int64_t>& indices) {
  const bool transposes = found.channels_adjacent() && !indices.channels_adjacent();
  const Scratch<T> planar(transposes ? found.count() : 0);
  if (transposes)
    copy(found, c_ordered(planar.data(), found.size)), found = c_ordered(planar.data(), found.size);
  const Loops loops = merged_loops(found.size, found.stride, indices.stride);
  const Loop inner = loops[0];
  constexpr Index kCount = kVectorBytes / 8;  // a vector wider than a register would go through the stack
  typedef Int Narrow __attribute__((vector_size(kCount * sizeof(Int))));
  typedef std::int64_t Wide __attribute__((vector_size(kVectorBytes)));
  for_each_run(loops, [&, inner, origin](Index i, Index j) {
    const T* const from = found.data + i;
    std::int64_t* const to = indices.data + j;
    Index k = 0;
    for (; inner.from == 1 && inner.to == 1 && k + kCount <= inner.count; k += kCount) {
      Narrow narrow;
      std::memcpy(&narrow, from + k, sizeof narrow);
      const Wide wide = __builtin_convertvector(narrow, Wide) + origin;
      std::memcpy(to + k, &wide, sizeof wide);
    }
    for (; k < inner.count; k++) to[k * inner.to] = origin + std::bit_cast<Int>(from[k * inner.from]);
  });
}

// The sum of each window of `x`, over the product of its row's and its column's divisor if there are any.
void sum_windows(const PoolTask& task, const View<const T>& x, const Windows& rows, const Windows& columns,
                 const Span* row_spans = nullptr, const Span* column_spans = nullptr) {
  const Scratch<T> table(columns.count + kLanes);
  for (Index j = 0; j < columns.count + kLanes; j++)
    table[j] = column_spans && j < columns.count ? T(column_spans[j].divisor) : 1;
  task.walk(x, rows, columns,
            [row_spans, divisors = table.data()]<class O>(const O& outputs, const View<T>& y) CONVOLT_INLINE {
              Vec sums[O::kCount];
              if (outputs.height * outputs.width <= kLongWindow) {
                outputs.fold(0, sums, [](Vec a, Vec b) { return a + b; });
              } else {
                WideVec totals[O::kCount] = {};
                outputs.each([&](int p) { sums[p] = Vec{}; });
                outputs.read(0, [&](int p, Vec value, Index, Index j) {
                  sums[p] += value;
                  if (j + 1 == outputs.width || j % 64 == 63)
                    totals[p] += __builtin_convertvector(std::exchange(sums[p], Vec{}), WideVec);
                });
                outputs.each([&](int p) { sums[p] = __builtin_convertvector(totals[p], Vec); });
              }
              outputs.each([&](int p) {
                if (row_spans)
                  sums[p] /= T(row_spans[outputs.row(p)].divisor) * outputs.of_columns(divisors, p);
                store(outputs.in(y, p), sums[p], outputs.lanes);
              });
            });
}

// The same for windows of one cell at most, and channels-last arrays.
void copy_windows(const PoolTask& task, const View<const T>& x, const Windows& rows, const Windows& columns) {
  const View<T> y = task.y;
  const bool cold = task.cold;
  for (Index n = 0; n < y.size[kN]; n++) {
    for (Index h = 0; h < rows.count; h++) {
      for (Index w = 0; w < columns.count; w++) {
        const bool empty = !rows.cells[h].count || !columns.cells[w].count;
        const T* const from = x.at(n, 0, rows.cells[h].first, columns.cells[w].first);
        T* const to = y.at(n, 0, h, w);
        for_each_vector(y.size[kC], [&](Index c, Index lanes) {
          if (cold) prefetch<1>(to + c + kAhead);
          store(to + c, empty ? Vec{} : load(from + c, lanes), lanes);
        });
      }
    }
  }
}

// An axis that reaches at least as far as these spans do.
Axis bounding_axis(const Span* spans, Index inputs, Index outputs) {
  Axis axis{inputs, outputs, 1, 1, 1, 0};
  for (Index i = 0; i < outputs; i++) {
    axis.taps = std::max<Index>(axis.taps, spans[i].stop - spans[i].start);
    if (i) axis.stride = std::max<Index>(axis.stride, spans[i].start - spans[i - 1].start);
  }
  return axis;
}

Windows span_windows(const Span* spans, Range outputs) {
  return {outputs, 1, [&](Index i) { return Range{spans[i].start, spans[i].stop - spans[i].start}; }};
}

Windows tap_windows(const Axis& axis, Range outputs) {
  return {outputs, axis.dilation, [&](Index i) {
            const Range taps = axis.live_taps({i, 1});
            return Range{axis.source(i, taps.first), taps.count};
          }};
}

// For each input, the outputs whose spans hold it.
void invert_spans(const Span* spans, Index outputs, Index inputs, Span* inverse) {
  for (Index i = 0, start = 0, stop = 0; i < inputs; i++) {
    while (start < outputs && spans[start].stop <= i) start++;
    while (stop < outputs && spans[stop].start <= i) stop++;
    inverse[i] = {start, std::max(start, stop), 1};
  }
}

// Adds gradients at their indices until one is not below `limit`, and returns how many it added. With
// `Interleaved`, each belongs to the next channel.
template <bool Interleaved>
[[gnu::noinline]] Index scatter_run(const T* values, Index value_step, const std::int64_t* indices,
                                    Index index_step, Index count, T* to, Index pitch, std::uint64_t limit) {
  for (Index i = 0; i < count; i++) {
    const std::uint64_t index = indices[i * index_step];
    if (index >= limit) return i;
    to[Interleaved ? index * pitch + i : index * pitch] += values[i * value_step];
  }
  return count;
}

// Clears a plane, or some channels of a channels-last image, and adds its gradients. Cells are cleared only
// just before the first gradient that reaches them, so that they are still in cache.
bool scatter_gradients(const View<const T>& grad_y, const View<const std::int64_t>& indices,
                       const View<T>& grad_x) {
  constexpr Index kClearAhead = 4096;  // elements
  const Index channels = grad_x.size[kC], cells = grad_x.size[kH] * grad_x.size[kW];
  const Index pitch = grad_x.stride[grad_x.size[kW] > 1 ? kW : kH];
  Index cleared = 0;
  const auto clear_to = [&](Index end) {
    if (pitch <= channels) zero(grad_x.data + cleared * channels, (end - cleared) * channels);
    for (Index cell = cleared; pitch > channels && cell < end; cell++)
      zero(grad_x.data + cell * pitch, channels);
    cleared = end;
  };
  const auto clear_past = [&](Index cell) { clear_to(std::min(cells, cell + 1 + kClearAhead / channels)); };
  clear_past(0);

  // A run is a pixel's channels, or a row of a plane, or the whole plane if its rows follow each other.
  Shape runs = grad_y.size;
  const Dim along = channels > 1 ? kC : kW;
  Index count = std::exchange(runs[along], 1);
  if (along == kW && grad_y.rows_unbroken() && indices.rows_unbroken()) count *= std::exchange(runs[kH], 1);
  const auto scatter = along == kC ? scatter_run<true> : scatter_run<false>;
  const Index value_step = grad_y.stride[along], index_step = indices.stride[along];
  for (Index h = 0; h < runs[kH]; h++) {
    for (Index w = 0; w < runs[kW]; w++) {
      const T* values = grad_y.at(0, 0, h, w);
      const std::int64_t* where = indices.at(0, 0, h, w);
      for (Index i = 0;;) {
        i += scatter(values + i * value_step, value_step, where + i * index_step, index_step, count - i,
                     grad_x.data + (along == kC ? i : 0), pitch, cleared);
        if (i == count) break;
        if (std::uint64_t(where[i * index_step]) >= std::uint64_t(cells)) return false;
        clear_past(where[i * index_step]);
      }
    }
  }
  clear_to(cells);
  return true;
}

}  // namespace

void max_pool(const MaxPool<T>& pool) {
  const Pooling kind = pool.indices ? Pooling::kValuesAndIndices : Pooling::kValues;
  run_pooling(pool.x, pool.y, pool.rows, pool.columns, kind, [&](const PoolTask& task) {
    const Windows rows = tap_windows(pool.rows, task.block.rows),
                  columns = tap_windows(pool.columns, task.block.columns);
    if (!pool.indices) {
      return task.walk(task.inputs(rows, columns), rows, columns,
                       []<class O>(const O& outputs, const View<T>& y) CONVOLT_INLINE {
                         Vec best[O::kCount];
                         outputs.fold(kLowest, best, [](Vec a, Vec b) { return max(a, b); });
                         outputs.each([&](int p) { store(outputs.in(y, p), best[p], outputs.lanes); });
                       });
    }
    const PoolTask::Buffer found(task, task.y.size);
    const Index width = pool.x.size[kW], down = rows.step * width;
    task.walk(task.inputs(rows, columns), rows, columns,
              [=, where = found.view, tops = rows.cells.data()]<class O>(const O& outputs,
                                                                         const View<T>& y) CONVOLT_INLINE {
                Vec best[O::kCount];
                IntVec cell[O::kCount];
                outputs.each([&](int p) { best[p] = splat(kLowest), cell[p] = outputs.column_of(0); });
                outputs.read(kLowest, [&](int p, Vec value, Index i, Index j) {
                  const IntVec wins = (value > best[p]) | (value != value);
                  best[p] = wins ? value : best[p];
                  cell[p] = wins ? outputs.column_of(j) + Int(i * down) : cell[p];
                });
                outputs.each([&](int p) {
                  store(outputs.in(y, p), best[p], outputs.lanes);
                  store(outputs.in(where, p),
                        Vec(cell[p] + (Int(tops[outputs.row(p)].first * width) + outputs.column_origin(p))),
                        outputs.lanes);
                });
              });
    store_indices(found.view, rows.reach.first * width + columns.reach.first,
                  {pool.indices + (task.y.data - pool.y.data), task.y.size, task.y.stride});
  });
}

bool max_pool_grad(const View<const T>& grad_y, const View<const std::int64_t>& indices,
                   const View<T>& grad_x) {
  const Index images = grad_x.size[kN], channels = grad_x.size[kC];
  const int threads = threads_for(grad_x.count() / 4. + 3. * grad_y.count());
  const Index step = grad_x.channels_adjacent() ? channels : 1;
  const Index unit = step > 1 ? kLine : 1,
              parts = std::min(ceil_div(channels, unit),
                               images >= 4 * threads ? 1 : threads / std::gcd<Index>(images, threads));
  std::atomic<bool> in_range = true;
  parallel_for(images * parts, threads, [&](Index task) {
    for_each_piece(share(channels, parts, task % parts, unit), step, [&](Range some) {
      const auto part = [&](auto array) { return array.slice(kN, {task / parts, 1}).slice(kC, some); };
      if (!scatter_gradients(part(grad_y), part(indices), part(grad_x))) in_range = false;
    });
  });
  return in_range;
}

void avg_pool(const AvgPool<T>& pool) {
  const Axis down = bounding_axis(pool.rows, pool.x.size[kH], pool.y.size[kH]);
  const Axis across = bounding_axis(pool.columns, pool.x.size[kW], pool.y.size[kW]);
  run_pooling(pool.x, pool.y, down, across, Pooling::kValues, [&](const PoolTask& task) {
    const Windows rows = span_windows(pool.rows, task.block.rows),
                  columns = span_windows(pool.columns, task.block.columns);
    sum_windows(task, task.inputs(rows, columns), rows, columns, pool.rows + task.block.rows.first,
                pool.columns + task.block.columns.first);
  });
}

// Each input's gradient is a window sum too: of the divided gradients of the outputs that cover it.
void avg_pool_grad(const AvgPool<T>& pool) {
  const Shape outputs = pool.x.size, inputs = pool.y.size;
  const Scratch<Span> row_spans(inputs[kH]), column_spans(inputs[kW]);
  invert_spans(pool.rows, outputs[kH], inputs[kH], row_spans);
  invert_spans(pool.columns, outputs[kW], inputs[kW], column_spans);
  const Axis down = bounding_axis(row_spans, outputs[kH], inputs[kH]),
             across = bounding_axis(column_spans, outputs[kW], inputs[kW]);
  run_pooling(pool.x, pool.y, down, across, Pooling::kAverageGrad, [&](const PoolTask& task) {
    const Windows rows = span_windows(row_spans, task.block.rows),
                  columns = span_windows(column_spans, task.block.columns);
    const View<const T> grads = task.inputs(rows, columns);
    const PoolTask::Buffer shares(task, grads.size);
    if (grads.count()) {
      const auto singly = [](Range reach) {
        return Windows({0, reach.count}, 1, [](Index i) { return Range{i, 1}; });
      };
      sum_windows({{}, shares.view, {}, task.along_width}, grads, singly(rows.reach), singly(columns.reach),
                  pool.rows + rows.reach.first, pool.columns + columns.reach.first);
    }
    const bool copies = down.taps * across.taps == 1 && !task.along_width && task.y.channels_adjacent();
    copies ? copy_windows(task, shares.view, rows, columns) : sum_windows(task, shares.view, rows, columns);
  });
}

}  // namespace convolt::CONVOLT_TARGET
