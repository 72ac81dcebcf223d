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
constexpr Method kDepthwise{"direct", "depthwise strips", depthwise_conv, depthwise_weight_grad};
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
  if (&method == &kDepthwise || (weight.stride[kC] != 1 && weight.stride[kN] != 1))
    input.reorder(queue, tap_major<float>(nullptr, weight.size, weight.size[kN]));
  return input;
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
  const Input filters = weight_for(queue, weight, choose(*this, choice), channels_last(grad_y)),
              biases = contiguous_bias(queue, bias);
  const Filters<const float> all = Filters<const float>::of(filters.view, groups);
  const std::vector<Phase> row_phases = phases(rows), column_phases = phases(columns);
  if (leaves_gaps(rows, row_phases) || leaves_gaps(columns, column_phases)) {
    copy(queue, bias, grad_x);
  }
  for (const Phase& row : row_phases) {
    for (const Phase& column : column_phases) {
      const ConvShape shape{images, groups, out_channels, in_channels, row.axis, column.axis};
      const View<const float> taps = all.first.swapped(kN, kC)
                                         .slice(kH, {row.last_tap, row.axis.taps}, -row.tap_step)
                                         .slice(kW, {column.last_tap, column.axis.taps}, -column.tap_step);
      const View<float> part = grad_x.slice(kH, {row.first, row.axis.outputs}, rows.stride)
                                   .slice(kW, {column.first, column.axis.outputs}, columns.stride);
      choose(shape, choice)
          .conv(queue, {shape, grad_y, {taps, all.group_stride}, biases.view.data, part, {}});
    }
  }
}

void Convolution::weight_grad(const Queue& queue, View<const float> x, View<const float> grad_y,
                              View<float> grad_weight) const {
  choose(*this, choice).weight_grad(queue, {*this, x, grad_y, grad_weight, nullptr});
}

void channel_sum(const Queue& queue, View<const float> x, float* out) {
  RowSums<Identity>{x.data, axes(x, {kC}), pixels(x), out}.run(queue);
}

}  // namespace convolt::cuda
