// Convolution as a product with the matrix of windows, which is never written out.
#include "cuda/methods.cuh"
#include "cuda/multiply.cuh"

namespace convolt::cuda {
namespace {

// The cells of a window, or the taps of a filter, in the order that reads the image best.
Dimension patch(Digit channels, Digit rows, Digit columns, bool channels_last) {
  return channels_last ? std::vector{channels, columns, rows} : std::vector{columns, rows, channels};
}

template <class T>
Dimension taps(const View<T>& filters, bool channels_last) {
  const auto digit = [&](Dim dim) { return Digit{filters.size[dim], filters.stride[dim]}; };
  return patch(digit(kC), digit(kH), digit(kW), channels_last);
}

// A row for each output pixel. An axis without padding needs no bounds, and may then be read in vectors.
Operand windows(const ConvShape& shape, const View<const float>& x) {
  const Axis &rows = shape.rows, &columns = shape.columns;
  const Index down = rows.pads({0, rows.outputs}), across = columns.pads({0, columns.outputs});
  const auto row_digit = [&](Index count, Index step) {
    return Digit{count, step * x.stride[kH], step * down, 0};
  };
  const auto column_digit = [&](Index count, Index step) {
    return Digit{count, step * x.stride[kW], 0, step * across};
  };
  const Cell corner{-rows.pad * x.stride[kH] - columns.pad * x.stride[kW], unsigned(-rows.pad * down),
                    unsigned(-columns.pad * across)};
  return {x.data,
          {{column_digit(columns.outputs, columns.stride),
            row_digit(rows.outputs, rows.stride),
            {shape.images, x.stride[kN]}},
           corner},
          patch({shape.in_channels, x.stride[kC]}, row_digit(rows.taps, rows.dilation),
                column_digit(columns.taps, columns.dilation), channels_last(x)),
          shape.in_channels * x.stride[kC],
          unsigned(rows.inputs),
          unsigned(columns.inputs)};
}

}  // namespace

void direct_conv(const Queue& queue, const Conv<float>& conv) {
  const View<const float>& filters = conv.filters.first;
  const Index count = conv.out_channels, step = conv.y.stride[kC];
  const Operand weights{filters.data, axes(filters, {kN}), taps(filters, channels_last(conv.x)),
                        conv.filters.group_stride};
  const Result y{conv.y.data, pixels(conv.y), {count, step}, count * step, {conv.bias}};
  multiply(queue, {windows(conv, conv.x), weights, y, conv.groups});
}

void direct_weight_grad(const Queue& queue, const WeightGrad<float>& grad) {
  const Index count = grad.out_channels, step = grad.grad_y.stride[kC];
  const auto [filters, group_stride] = Filters<float>::of(grad.grad_weight, grad.groups);
  Operand x = windows(grad, grad.x);
  std::swap(x.outer, x.depth);
  const Operand grad_y{grad.grad_y.data, {count, step}, pixels(grad.grad_y), count * step};
  multiply(queue, {x,
                   grad_y,
                   {filters.data, taps(filters, channels_last(grad.x)), axes(filters, {kN}), group_stride},
                   grad.groups});
}

}  // namespace convolt::cuda
