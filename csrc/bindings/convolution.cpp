#include "bindings/arrays.h"
#include "core/conv.h"

namespace convolt::bindings {
namespace {

Algorithm parse_algorithm(std::string_view name) {
  return name == "auto" ? Algorithm::kAuto : name == "direct" ? Algorithm::kDirect : Algorithm::kWinograd;
}

template <class T>
Convolution<T> checked(const Shape& x, const Shape& weight, const Shape& y, const py::tuple& numbers,
                       Index groups, std::string_view algorithm = "auto") {
  const Window w = window_of(numbers);
  require(w.fits(x, weight, y, groups), "the arrays do not fit the convolution");
  return {w, groups, parse_algorithm(algorithm)};
}

// A bias of any stride.
template <class T>
class Bias {
 public:
  Bias(Optional array, Index count) : copy_(array ? count : 0), given_(array) {
    if (!array) return;
    const View<const T> from = view<const T>(*array, 1);
    require(from.size[kW] == count, "expected one bias a channel");
    for (Index i = 0; i < count; i++) copy_[i] = *from.at(0, 0, 0, i);
  }
  const T* data() const { return given_ ? copy_.data() : nullptr; }

 private:
  Scratch<T> copy_;
  bool given_;
};

void forward(Array x, Array weight, Optional bias, Array out, const py::tuple& window, Index groups,
             std::string_view algorithm, const Packed* packed, Optional add, bool relu, bool pool) {
  with_type(out, [&]<class T> {
    const View<const T> from = view<const T>(x), filters = view<const T>(weight, 4, true);
    const View<T> to = view<T>(out);
    const Epilogue<T> epilogue{pool, like<const T>(out, add), relu};
    released(&Convolution<T>::forward,
             checked<T>(from.size, filters.size, to.size, window, groups, algorithm), from, filters,
             Bias<T>(bias, to.size[kC]).data(), to, epilogue, packed);
  });
}

void input_grad(Array grad_out, Array weight, Optional bias, Array out, const py::tuple& window, Index groups,
                std::string_view algorithm, Optional add, Optional gate) {
  with_type(out, [&]<class T> {
    const View<const T> from = view<const T>(grad_out), filters = view<const T>(weight, 4, true);
    const View<T> to = view<T>(out);
    const Epilogue<T> epilogue{false, like<const T>(out, add), false, like<const T>(out, gate)};
    released(&Convolution<T>::input_grad,
             checked<T>(to.size, filters.size, from.size, window, groups, algorithm), from, filters,
             Bias<T>(bias, to.size[kC]).data(), to, epilogue);
  });
}

void weight_grad(Array x, Array grad_out, Array out, Optional bias_out, const py::tuple& window, Index groups,
                 std::string_view algorithm) {
  with_type(out, [&]<class T> {
    const View<const T> from = view<const T>(x), grad = view<const T>(grad_out);
    const View<T> to = view<T>(out);
    released(&Convolution<T>::weight_grad,
             checked<T>(from.size, to.size, grad.size, window, groups, algorithm), from, grad, to,
             bias_out ? vector<T>(*bias_out, to.size[kN]) : nullptr);
  });
}

void channel_sum(Array x, Array out) {
  with_type(out, [&]<class T> {
    const View<const T> from = view<const T>(x);
    released(kernels<T>().channel_sum, from, vector<T>(out, from.size[kC]));
  });
}

std::tuple<const char*, std::string, Index> explain(Array x, Array weight, const Shape& out_shape,
                                                    const py::tuple& window, Index groups,
                                                    std::string_view algorithm) {
  const Plan plan = with_type(x, [&]<class T> {
    const View<const T> from = view<const T>(x), filters = view<const T>(weight, 4, true);
    return checked<T>(from.size, filters.size, out_shape, window, groups, algorithm)
        .plan(from, filters, out_shape);
  });
  return {plan.method == Method::kWinograd || plan.method == Method::kRowPairs ? "winograd" : "direct",
          plan.describe(), plan.threads * plan.task_bytes + plan.shared_bytes};
}

Packed pack(Array x, Array weight, const Shape& out_shape, bool channels_last, const py::tuple& window,
            Index groups, bool cached, bool pool) {
  return with_type(x, [&]<class T> {
    const View<const T> from = view<const T>(x), filters = view<const T>(weight, 4, true);
    return released(&Convolution<T>::pack, checked<T>(from.size, filters.size, out_shape, window, groups),
                    from, filters, out_shape, cached ? Packing::kAhead : Packing::kAheadCompact,
                    channels_last, pool);
  });
}

}  // namespace

void bind_convolution(py::module_& module) {
  py::class_<Packed>(module, "Packed");
  module.def("conv", [](Array x, Array weight, Optional bias, Array out, const py::tuple& window,
                        Index groups, std::string_view algorithm) {
    forward(x, weight, bias, out, window, groups, algorithm, nullptr, {}, false, false);
  });
  module.def(
      "conv_fused", [](Array x, Array weight, Optional bias, Array out, const py::tuple& window, Index groups,
                       std::optional<const Packed*> packed, Optional add, bool relu, bool pool) {
        forward(x, weight, bias, out, window, groups, "auto", packed.value_or(nullptr), add, relu, pool);
      });
  module.def("conv_input_grad", [](Array grad_out, Array weight, Optional bias, Array out,
                                   const py::tuple& window, Index groups, std::string_view algorithm) {
    input_grad(grad_out, weight, bias, out, window, groups, algorithm, {}, {});
  });
  module.def("conv_input_grad_fused",
             [](Array grad_out, Array weight, Array out, const py::tuple& window, Index groups, Optional add,
                Optional gate) { input_grad(grad_out, weight, {}, out, window, groups, "auto", add, gate); });
  module.def("conv_weight_grad", weight_grad);
  module.def("channel_sum", channel_sum);
  module.def("conv_plan", explain);
  module.def("pack", pack);
}

}  // namespace convolt::bindings
