// Pooling. A gradient is gathered, each input adding up its own outputs in order, so no floats are added
// atomically.
#include <climits>

#include "cuda/operations.h"
#include "cuda/reduce.cuh"

namespace convolt::cuda {
namespace {

struct Interval {
  int first, end;
};

// The inputs of one output's window, `dilation` apart, without the padding.
__device__ Interval window(const Axis& axis, const Divisor& dilation, int output) {
  const Index start = output * axis.stride - axis.pad, last = start + (axis.taps - 1) * axis.dilation;
  const Index skipped = start < 0 ? dilation.divide(axis.dilation - 1 - start) : 0;
  return {int(start + skipped * axis.dilation), int(min(last + 1, axis.inputs))};
}

// How far outputs lie, at most, before and after the one that is level with the input that they chose.
struct Reach {
  int up, down, left, right;
  int out_of_range;
};

// The output that is level with an input, when both sides are stretched to one length.
struct Level {
  Index outputs;
  Divisor inputs;

  __device__ int operator()(Index input) const { return inputs.divide(input * outputs); }
};

// Nearly every thread finds the bound high enough already. A stale read only costs an atomic.
__device__ void raise(int* bound, int value) {
  if (value > *bound) atomicMax(bound, value);
}

Reach measure_reach(const Queue& queue, const View<const std::int64_t>& indices, const Level& row,
                    const Level& column, Index cells) {
  const auto memory = queue.scratch<Reach>(1);
  Reach* reach = memory.get();
  if (!queue.dry) check(cudaMemsetAsync(reach, 0, sizeof(Reach), queue.stream));
  const Walk walk(indices);
  for_each(queue, walk.count, [=] __device__(Index i) {
    const Position p = walk[i];
    Index index = __ldg(at(indices, p.n, p.c, p.h, p.w));
    if (index < 0 || index >= cells) return raise(&reach->out_of_range, 1);
    const int across = p.w - column(column.inputs.split(index)), down = p.h - row(index);
    raise(down < 0 ? &reach->up : &reach->down, abs(down));
    raise(across < 0 ? &reach->left : &reach->right, abs(across));
  });
  return queue.download(reach);
}

// A span on the device, and for the gradient the outputs whose spans hold an input.
struct alignas(16) Stretch {
  int start, stop;
  float divisor, scale;  // scale is 1 / divisor
};

// One table for both axes: `rows` spans, then `columns`.
std::vector<Stretch> stretches(const AvgPool<float>& pool, const Shape& pooled) {
  std::vector<Stretch> all;
  for (const auto& [spans, count] : {std::pair{pool.rows, pooled[kH]}, {pool.columns, pooled[kW]}}) {
    for (Index i = 0; i < count; i++)
      all.push_back(
          {int(spans[i].start), int(spans[i].stop), float(spans[i].divisor), 1.f / spans[i].divisor});
  }
  return all;
}

void append_inverse(const Span* spans, Index outputs, Index inputs, std::vector<Stretch>& table) {
  int first = 0, end = 0;
  for (Index input = 0; input < inputs; input++) {
    while (first < outputs && spans[first].stop <= input) first++;
    while (end < outputs && spans[end].start <= input) end++;
    table.push_back({first, end, 0, 0});
  }
}

Index longest(const Span* spans, Index count) {
  Index length = 0;
  for (Index i = 0; i < count; i++) length = std::max<Index>(length, spans[i].stop - spans[i].start);
  return length;
}

// The terms of an output are the cells of the largest window, less those that its own lacks.
struct Average {
  static constexpr int kValues = 1;
  struct Place {
    const float* x;
    float* y;
    int height, width;
    float divisor;
  };

  View<const float> x;
  View<float> y;
  Walk walk;
  const Stretch *rows, *columns;
  Divisor widest;

  __device__ Place locate(Index output) const {
    const Position p = walk[output];
    const Stretch row = rows[p.h], column = columns[p.w];
    return {at(x, p.n, p.c, row.start, column.start), at(y, p.n, p.c, p.h, p.w), row.stop - row.start,
            column.stop - column.start, row.divisor * column.divisor};
  }
  __device__ void add(const Place& place, Index term, float (&total)[1]) const {
    const Index w = widest.split(term), h = term;
    if (h < place.height && w < place.width)
      total[0] += __ldg(place.x + (h * x.stride[kH] + w * x.stride[kW]));
  }
  __device__ void store(const Place& place, const float (&total)[1]) const {
    *place.y = total[0] / place.divisor;
  }
};

}  // namespace

void max_pool(const Queue& queue, const MaxPool<float>& pool) {
  const Walk walk(pool.y);
  const Divisor down = pool.rows.dilation, across = pool.columns.dilation;
  for_each(queue, walk.count, [=] __device__(Index i) {
    const Position p = walk[i];
    const Interval rows = window(pool.rows, down, p.h), columns = window(pool.columns, across, p.w);
    const float* plane = at(pool.x, p.n, p.c);
    float best = -INFINITY;
    unsigned best_row = rows.first, best_column = columns.first;
    for (unsigned h = rows.first; h < unsigned(rows.end); h += pool.rows.dilation) {
      for (unsigned w = columns.first; w < unsigned(columns.end); w += pool.columns.dilation) {
        const float value = __ldg(plane + (h * pool.x.stride[kH] + w * pool.x.stride[kW]));
        if (value > best || isnan(value)) best = value, best_row = h, best_column = w;
      }
    }
    float* y = at(pool.y, p.n, p.c, p.h, p.w);
    *y = best;
    if (pool.indices) pool.indices[y - pool.y.data] = best_row * pool.columns.inputs + best_column;
  });
}

// The indices themselves show how far an input has to look for its outputs: about as far as the window
// reaches.
void max_pool_grad(const Queue& queue, View<const float> grad_y, View<const std::int64_t> indices,
                   View<float> grad_x) {
  const int height = grad_y.size[kH], width = grad_y.size[kW];
  const Level row{height, grad_x.size[kH]}, column{width, grad_x.size[kW]};
  const Reach reach = measure_reach(queue, indices, row, column, grad_x.size[kH] * grad_x.size[kW]);
  if (reach.out_of_range) throw std::invalid_argument("indices must lie in [0, H * W) of x");
  const Walk walk(grad_x);
  for_each(queue, walk.count, [=] __device__(Index i) {
    const Position p = walk[i];
    const Index own = p.h * grad_x.size[kW] + p.w;
    const int level_h = row(p.h), level_w = column(p.w);
    float sum = 0;
    for (int h = max(level_h - reach.up, 0); h <= min(level_h + reach.down, height - 1); h++) {
      for (int w = max(level_w - reach.left, 0); w <= min(level_w + reach.right, width - 1); w++) {
        if (__ldg(at(indices, p.n, p.c, h, w)) == own) sum += __ldg(at(grad_y, p.n, p.c, h, w));
      }
    }
    *at(grad_x, p.n, p.c, p.h, p.w) = sum;
  });
}

void avg_pool(const Queue& queue, const AvgPool<float>& pool) {
  if (!pool.y.count()) return;
  const Shape& pooled = pool.y.size;
  const auto table = queue.upload(stretches(pool, pooled));
  const Index height = longest(pool.rows, pooled[kH]), width = longest(pool.columns, pooled[kW]);
  reduce(queue, Average{pool.x, pool.y, Walk(pool.y), table.get(), table.get() + pooled[kH], width},
         {pool.y.count(), height * width, !channels_last(pool.x)});
}

void avg_pool_grad(const Queue& queue, const AvgPool<float>& pool) {
  if (!pool.y.count()) return;
  const Shape &pooled = pool.x.size, &whole = pool.y.size;
  std::vector<Stretch> all = stretches(pool, pooled);
  append_inverse(pool.rows, pooled[kH], whole[kH], all);
  append_inverse(pool.columns, pooled[kW], whole[kW], all);
  const auto table = queue.upload(all);
  const Stretch *rows = table.get(), *columns = rows + pooled[kH];
  const Stretch *row_outputs = columns + pooled[kW], *column_outputs = row_outputs + whole[kH];
  const Walk walk(pool.y);
  for_each(queue, walk.count, [=] __device__(Index i) {
    const Position p = walk[i];
    const Stretch down = row_outputs[p.h], across = column_outputs[p.w];
    float total = 0;
    for (int h = down.start; h < down.stop; h++) {
      float sum = 0;
      for (int w = across.start; w < across.stop; w++)
        sum += __ldg(at(pool.x, p.n, p.c, h, w)) * columns[w].scale;
      total += sum * rows[h].scale;
    }
    *at(pool.y, p.n, p.c, p.h, p.w) = total;
  });
}

}  // namespace convolt::cuda
