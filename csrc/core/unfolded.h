// Both gradients of a layer with very few outputs, as matrix products with its windows written out.
//
// Such a layer spends its time on moving weights. Here each window is laid out like a filter, so the product
// reads the weights, or writes their gradient, once and in the order of their memory.
#pragma once

#include "core/kernels.h"

namespace convolt {

template <class T>
class Unfolded {
 public:
  // A filter has to span as many elements as it has, so a gradient, which cannot overlap itself, has no gaps.
  // No scratch is larger than the weights.
  static bool suits(const ConvShape& shape, const View<const T>& filters, Index most_pixels) {
    Index span = 1;
    for (const Dim dim : {kC, kH, kW}) span += (filters.size[dim] - 1) * std::abs(filters.stride[dim]);
    // The other methods drop the taps that read only padding.
    const auto live = [](const Axis& axis) { return axis.live_taps({0, axis.outputs}).count; };
    const Index pixels = shape.pixels();
    return shape.groups == 1 && pixels && pixels <= span && span == shape.taps() * shape.in_channels &&
           std::ranges::min(filters.stride) >= 0 &&
           pixels <= most_pixels * live(shape.rows) * live(shape.columns) / shape.taps();
  }

  Unfolded(const ConvShape& shape, const View<const T>& grad_y)
      : shape_(shape),
        depth_(shape.taps() * shape.in_channels),
        grads_(grad_y.count()),
        windows_(shape.pixels() * depth_) {
    kernels<T>().copy(grad_y, pixel_major(grads_.data(), grad_y.size, shape.out_channels), false);
  }

  void weight_grad(const View<const T>& x, const View<T>& grad_weight) const {
    if (shape_.pads(shape_.outputs())) std::fill_n(windows_.data(), shape_.pixels() * depth_, T());
    for_each_tap(x, grad_weight.stride, [](const View<const T>& inputs, const View<T>& cells) {
      kernels<T>().copy(inputs, cells, false);
    });
    kernels<T>().gemm({grads().transposed(), windows<const T>(), matrix(grad_weight), 1, 0});
  }

  void add_input_grad(const View<const T>& weight, const View<T>& grad_x) const {
    kernels<T>().gemm({grads(), matrix(weight), windows<T>(), 1, 0});
    for_each_tap(grad_x, weight.stride, [](const View<T> inputs, const View<T> cells) {
      for (Index n = 0; n < cells.size[kN]; n++) {
        for (Index h = 0; h < cells.size[kH]; h++) {
          for (Index w = 0; w < cells.size[kW]; w++) {
            for (Index c = 0; c < cells.size[kC]; c++) *inputs.at(n, c, h, w) += *cells.at(n, c, h, w);
          }
        }
      }
    });
  }

 private:
  Matrix<const T> grads() const {
    return {grads_, shape_.pixels(), shape_.out_channels, shape_.out_channels, 1};
  }

  template <class Element>
  Matrix<Element> windows() const {
    return {windows_, shape_.pixels(), depth_, depth_, 1};
  }

  template <class Element>
  Matrix<Element> matrix(const View<Element>& filters) const {
    return {filters.data, shape_.out_channels, depth_, filters.stride[kN], 1};
  }

  // Calls `body(inputs, cells)` with what each tap reads of `x`, and where in the windows that belongs.
  template <class Element, class Body>
  void for_each_tap(const View<Element>& x, const Shape& order, Body body) const {
    const Axis &rows = shape_.rows, &columns = shape_.columns;
    View<T> all = pixel_major(windows_.data(), shape_.outputs().shape(shape_.in_channels), depth_);
    all.stride[kC] = order[kC];
    for (Index i = 0; i < rows.taps; i++) {
      const Range down = rows.live_outputs(i);
      for (Index j = 0; down.count && j < columns.taps; j++) {
        const Range across = columns.live_outputs(j);
        if (!across.count) continue;
        View<T> cells = all.slice(kH, down).slice(kW, across);
        cells.data += i * order[kH] + j * order[kW];
        body(x.slice(kH, {rows.source(down.first, i), down.count}, rows.stride)
                 .slice(kW, {columns.source(across.first, j), across.count}, columns.stride),
             cells);
      }
    }
  }

  const ConvShape shape_;
  const Index depth_;
  Scratch<T> grads_, windows_;
};

}  // namespace convolt
