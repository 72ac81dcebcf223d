// The three passes of a convolution on whole arrays, any of which may be empty.
#pragma once

#include "core/kernels.h"

namespace convolt {

struct Window {
  Index kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w, pad_top, pad_left;

  // Whether arrays of these shapes make a convolution with this window.
  bool fits(const Shape& x, const Shape& weight, const Shape& y, Index groups) const {
    return std::min({groups, kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w}) > 0 &&
           x[kN] == y[kN] && x[kC] % groups == 0 && y[kC] % groups == 0 &&
           weight == Shape{y[kC], x[kC] / groups, kernel_h, kernel_w};
  }

  Axis rows(const Shape& x, const Shape& y) const {
    return {x[kH], y[kH], kernel_h, stride_h, kernel_h > 1 ? dilation_h : 1, pad_top};
  }
  Axis columns(const Shape& x, const Shape& y) const {
    return {x[kW], y[kW], kernel_w, stride_w, kernel_w > 1 ? dilation_w : 1, pad_left};
  }
};

// Filters in the form that `choice` reads, for the kernels that made them.
struct Packed {
  const void* kernels;
  ConvShape shape, simplified;
  Choice choice;
  Memory filters;
};

template <class T>
struct Convolution {
  Window window;
  Index groups;
  Algorithm algorithm = Algorithm::kAuto;

  void forward(View<const T> x, View<const T> weight, const T* bias, View<T> y, Epilogue<T> epilogue = {},
               const Packed* packed = nullptr) const;
  void input_grad(View<const T> grad_y, View<const T> weight, const T* bias, View<T> grad_x,
                  Epilogue<T> epilogue = {}) const;
  void weight_grad(View<const T> x, View<const T> grad_y, View<T> grad_weight, T* grad_bias) const;

  // Of `x` these read only the sizes and strides.
  Plan plan(View<const T> x, View<const T> weight, Shape y) const;
  Packed pack(View<const T> x, View<const T> weight, Shape y, Packing packing, bool channels_last = false,
              bool pool = false) const;

 private:
  ConvShape shape(const Shape& x, const Shape& y) const;
  Conv<T> problem(View<const T> x, View<const T> weight, const T* bias, View<T> y,
                  Epilogue<T> epilogue) const;
  Conv<T> outline(View<const T> x, View<const T> weight, Shape y, bool channels_last, bool pool) const;
};

}  // namespace convolt
