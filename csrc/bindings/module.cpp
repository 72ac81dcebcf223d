// The extension module, with GEMM and pooling. backends/protocol.py describes each function.
#include "bindings/arrays.h"
#include "core/conv.h"
#include "core/threads.h"

namespace convolt::bindings {
namespace {

void gemm(Array a, Array b, Array out, double alpha, double beta) {
  with_type(out, [&]<class T> {
    static constexpr T kZero = 0;
    Gemm<T> g{matrix<const T>(a), matrix<const T>(b), matrix<T>(out), T(alpha), T(beta)};
    require(g.a.rows == g.c.rows && g.b.columns == g.c.columns && g.a.columns == g.b.rows,
            "matrices differ in size");
    if (!g.a.columns)
      g.a = {&kZero, g.c.rows, 1, 0, 0}, g.b = {&kZero, 1, g.c.columns, 0, 0};  // an empty sum
    if (dense_size(out)) released(kernels<T>().gemm, g);
  });
}

template <class A, class B>
void require_same_planes(const A& x, const B& y) {
  require(x.size[kN] == y.size[kN] && x.size[kC] == y.size[kC], "arrays differ in batch or channels");
}

void max_pool(Array x, Array out, Optional indices, const py::tuple& numbers) {
  with_type(out, [&]<class T> {
    const Window window = window_of(numbers);
    const View<const T> from = view<const T>(x);
    const View<T> to = view<T>(out);
    require_same_planes(from, to);
    require(!indices || sizeof(T) == 8 || from.size[kH] * from.size[kW] <= INT32_MAX,
            "float32 max pooling gives indices only for images of fewer than 2^31 pixels");
    const MaxPool<T> pool{from, to, like<std::int64_t>(out, indices), window.rows(from.size, to.size),
                          window.columns(from.size, to.size)};
    if (to.count()) released(kernels<T>().max_pool, pool);
  });
}

void max_pool_grad(Array grad_out, Array indices, Array out) {
  with_type(out, [&]<class T> {
    const View<const T> from = view<const T>(grad_out);
    const View<const std::int64_t> where = view<const std::int64_t>(indices);
    const View<T> to = view<T>(out);
    require_same_planes(from, to);
    require(from.size == where.size, "indices and gradient differ in shape");
    require(dense_size(out) ? released(kernels<T>().max_pool_grad, from, where, to) : !from.count(),
            "indices must lie in [0, H * W) of x");
  });
}

const Span* spans(Array table, Index inputs, Index outputs) {
  const View<const std::int64_t> v = view<const std::int64_t>(table, 2);
  require(v.size[kH] == outputs && v.size[kW] == 3 && table.flags() & py::array::c_style,
          "expected a span an output");
  const auto* all = reinterpret_cast<const Span*>(v.data);
  require(std::all_of(all, all + outputs,
                      [&](Span s) { return 0 <= s.start && s.start <= s.stop && s.stop <= inputs; }),
          "a span lies outside the image");
  return all;
}

template <bool Backward>
void avg_pool(Array x, Array out, Array rows, Array columns) {
  with_type(out, [&]<class T> {
    const View<const T> from = view<const T>(x);
    const View<T> to = view<T>(out);
    require_same_planes(from, to);
    const Shape &inputs = Backward ? to.size : from.size, &outputs = Backward ? from.size : to.size;
    const AvgPool<T> pool{from, to, spans(rows, inputs[kH], outputs[kH]),
                          spans(columns, inputs[kW], outputs[kW])};
    if (to.count()) released(Backward ? kernels<T>().avg_pool_grad : kernels<T>().avg_pool, pool);
  });
}

}  // namespace
}  // namespace convolt::bindings

PYBIND11_MODULE(_native, module) {
  using namespace convolt;
  module.attr("openmp") = has_openmp();
  module.def("set_num_threads", set_thread_count);
  module.def("available_isas", available_isas);
  module.def("get_isa", current_isa);
  module.def("set_isa", set_isa);
  module.def("empty", bindings::empty);
  module.def("gemm", bindings::gemm);
  module.def("max_pool", bindings::max_pool);
  module.def("max_pool_grad", bindings::max_pool_grad);
  module.def("avg_pool", bindings::avg_pool<false>);
  module.def("avg_pool_grad", bindings::avg_pool<true>);
  bindings::bind_convolution(module);
  bindings::bind_layers(module);
}
