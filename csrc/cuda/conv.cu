// The three passes of a convolution: each picks a method, and puts its problem into the form that the method
// takes.
#include "core/phases.h"
#include "cuda/methods.cuh"
#include "cuda/operations.h"
#include "cuda/reduce.cuh"

namespace convolt::cuda {
namespace {

struct Method {
  const char *algorithm, *variant;
  void (*conv)(const Queue&, const Conv<float>&);
  void (*weight_grad)(const Queue&, const WeightGrad<float>&);
};

constexpr Method kDirect{"direct", "implicit GEMM", direct_conv, direct_weight_grad};
constexpr Method kDepthwise{"direct", "depthwise tiles", depthwise_conv, depthwise_weight_grad};
constexpr Method kWinograd{"winograd", "F(4x4, 3x3)", winograd_conv, winograd_weight_grad};

const Method& choose(const ConvShape& shape, Choice choice) {
  if (!shape.pixels() || !shape.weights() || !shape.rows.inputs || !shape.columns.inputs) return kDirect;
  if (choice == Choice::kWinograd && !winograd_applies(shape)) {
    throw std::invalid_argument(
        "on a GPU, algorithm 'winograd' needs a 3x3 kernel at stride 1, and at least 8 input and 8 output "
        "channels a group");
  }
  if (choice == Choice::kWinograd ||
      (choice == Choice::kAuto && winograd_applies(shape) && winograd_pays(shape)))
    return kWinograd;
  return depthwise_suits(shape) ? kDepthwise : kDirect;
}

// A `from` without data stands for zeros.
void copy(const Queue& queue, const View<const float>& from, const View<float>& to) {
  const Walk walk(to);
  for_each(queue, walk.count, [=] __device__(Index i) {
    const Position p = walk[i];
    *at(to, p.n, p.c, p.h, p.w) = from.data ? __ldg(at(from, p.n, p.c, p.h, p.w)) : 0;
  });
}

// An input, or a copy of it in another order.
struct Input {
  View<const float> view;
  DeviceMemory<float> memory = nullptr;

  // `order` has no data yet.
  void reorder(const Queue& queue, View<float> order) {
    memory = queue.scratch<float>(view.count());
    order.data = memory.get();
    copy(queue, view, order);
    view = order;
  }
};

Input contiguous_bias(const Queue& queue, const View<const float>& bias) {
  Input input{bias};
  if (bias.data && !bias.channels_adjacent()) input.reorder(queue, c_ordered<float>(nullptr, bias.size));
  return input;
}

// Threads that read a channels-last image side by side want their weights side by side too.
Input weight_for(const Queue& queue, const View<const float>& weight, const Method& method,
                 bool channels_last) {
  Input input{weight};
  if (!channels_last || &method == &kWinograd) return input;
  const bool scattered = &method == &kDepthwise
                             ? weight.size[kH] * weight.size[kW] > 9  // fewer share cache lines
                             : weight.stride[kC] != 1 && weight.stride[kN] != 1;
  if (scattered) input.reorder(queue, tap_major<float>(nullptr, weight.size, weight.size[kN]));
  return input;
}

// All of an input gradient as one convolution, of the outputs' gradient with gaps for the stride.
Phase spread_out(const Axis& axis) {
  return {0, axis.taps - 1, 1, {axis.outputs, axis.inputs, axis.taps, 1, 1, axis.taps - 1 - axis.pad}};
}

struct Identity {
  __device__ static float of(float x) { return x; }
};

}  // namespace

std::pair<const char*, const char*> Convolution::describe() const {
  const Method& method = choose(*this, choice);
  return {method.algorithm, method.variant};
}

void Convolution::forward(const Queue& queue, View<const float> x, View<const float> weight,
                          View<const float> bias, View<float> y) const {
  if (!y.count()) return;
  const Method& method = choose(*this, choice);
  const Input filters = weight_for(queue, weight, method, channels_last(x)),
              biases = contiguous_bias(queue, bias);
  method.conv(queue, {*this, x, Filters<const float>::of(filters.view, groups), biases.view.data, y, {}});
}

void Convolution::input_grad(const Queue& queue, View<const float> grad_y, View<const float> weight,
                             View<const float> bias, View<float> grad_x) const {
  if (!grad_x.count()) return;
  const Method& method = choose(*this, choice);
  const Input filters = weight_for(queue, weight, method, channels_last(grad_y)),
              biases = contiguous_bias(queue, bias);
  const Filters<const float> all = Filters<const float>::of(filters.view, groups);
  const auto problem = [&](const Phase& row, const Phase& column, const View<float>& part) {
    return Conv<float>{{images, groups, out_channels, in_channels, row.axis, column.axis},
                       grad_y,
                       {phase_taps(all.first, row, column), all.group_stride},
                       biases.view.data,
                       part,
                       {}};
  };
  if (&method == &kDepthwise && depthwise_spreads(*this)) {
    const Conv<float> whole = problem(spread_out(rows), spread_out(columns), grad_x);
    if (depthwise_suits(whole)) return depthwise_spread(queue, whole);
  }
  const std::vector<Phase> row_phases = phases(rows), column_phases = phases(columns);
  if (leaves_gaps(rows, row_phases) || leaves_gaps(columns, column_phases)) copy(queue, bias, grad_x);
  for (const Phase& row : row_phases) {
    for (const Phase& column : column_phases) {
      const Conv<float> part = problem(row, column, phase_cells(grad_x, *this, row, column));
      choose(part, choice).conv(queue, part);
    }
  }
}

void Convolution::weight_grad(const Queue& queue, View<const float> x, View<const float> grad_y,
                              View<float> grad_weight, float* grad_bias) const {
  const Method& method = choose(*this, choice);
  method.weight_grad(queue, {*this, x, grad_y, grad_weight, grad_bias});
  if (grad_bias && &method != &kDepthwise) channel_sum(queue, grad_y, grad_bias);
}

void channel_sum(const Queue& queue, View<const float> x, float* out) {
  sum_rows<Identity>(queue, x.data, axes(x, {kC}), pixels(x), out);
}

}  // namespace convolt::cuda
