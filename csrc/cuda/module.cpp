// The CUDA extension module. backends/protocol.py describes each function; here each takes the device, the
// stream and an allocator first.
//
// Callers have checked their arguments; the checks here only keep a mistake there from reaching memory that
// is not the array's.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <bit>
#include <optional>

#include "core/conv.h"
#include "cuda/operations.h"

namespace convolt::cuda {
namespace {

namespace py = pybind11;

// An address, sizes, and strides in elements.
using Array = const std::tuple<std::uintptr_t, std::vector<Index>, std::vector<Index>>&;
using Optional = const std::optional<std::remove_cvref_t<Array>>&;
using WindowTuple = const std::array<Index, 8>&;
using Table = const py::array_t<std::int64_t, py::array::c_style>&;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// `allocate(bytes)` returns an object that owns device memory, and the address of that memory.
template <class... Arguments>
auto on_stream(void (*operation)(const Queue&, Arguments...)) {
  return [=](int device, std::uintptr_t stream, const py::function& allocate, Arguments... arguments) {
    Arena needs;
    operation({&needs}, arguments...);
    using Memory = std::pair<py::object, std::uintptr_t>;
    const Memory memory = needs.peak ? allocate(needs.peak).cast<Memory>() : Memory();
    const py::gil_scoped_release released;  // a launch waits when the stream is full
    Arena arena(memory.second);
    check(cudaSetDevice(device));
    operation({&arena, false, reinterpret_cast<cudaStream_t>(stream)}, arguments...);
  };
}

// The array's axes are these of the view.
template <class T>
View<T> view(Array array, std::initializer_list<Dim> dims) {
  const auto& [address, sizes, strides] = array;
  require(sizes.size() == dims.size() && strides.size() == dims.size(),
          "an array has the wrong number of dimensions");
  View<T> result{reinterpret_cast<T*>(address), {1, 1, 1, 1}, {}};
  for (int i = 0; const Dim dim : dims) {
    result.size[dim] = sizes[i];
    result.stride[dim] = sizes[i] > 1 ? strides[i] : 0;
    i++;
  }
  return result;
}

void require_side(Index side) {
  require(side <= kLongestSide,
          "on a GPU, the height and the width of an image, with its padding, must be at most 2^29");
}

template <class T = const float>
View<T> image(Array array) {
  const View<T> result = view<T>(array, {kN, kC, kH, kW});
  require_side(std::max(result.size[kH], result.size[kW]));
  return result;
}

template <class T>
Matrix<T> matrix(Array array) {
  const View<T> v = view<T>(array, {kH, kW});
  return {v.data, v.size[kH], v.size[kW], v.stride[kH], v.stride[kW]};
}

View<const float> bias_view(Optional bias, Index count) {
  if (!bias) return {};
  const auto result = view<const float>(*bias, {kC});
  require(result.size[kC] == count, "expected one bias a channel");
  return result;
}

Convolution convolution(const Shape& x, const Shape& weight, const Shape& y, WindowTuple numbers,
                        Index groups, std::string_view algorithm) {
  const auto w = std::bit_cast<Window>(numbers);
  require(w.fits(x, weight, y, groups), "the arrays do not fit the convolution");
  const ConvShape shape{x[kN], groups, x[kC] / groups, y[kC] / groups, w.rows(x, y), w.columns(x, y)};
  for (const Axis* axis : {&shape.rows, &shape.columns}) {
    require_side(std::max(axis->reach({0, axis->outputs}).count, std::abs(axis->pad) + axis->inputs));
  }
  return {shape, algorithm == "auto"     ? Choice::kAuto
                 : algorithm == "direct" ? Choice::kDirect
                                         : Choice::kWinograd};
}

void conv(const Queue& queue, Array x, Array weight, Optional bias, Array out, WindowTuple window,
          Index groups, std::string_view algorithm) {
  const auto from = image(x), filters = image(weight);
  const auto to = image<float>(out);
  convolution(from.size, filters.size, to.size, window, groups, algorithm)
      .forward(queue, from, filters, bias_view(bias, to.size[kC]), to);
}

void conv_input_grad(const Queue& queue, Array grad_out, Array weight, Optional bias, Array out,
                     WindowTuple window, Index groups, std::string_view algorithm) {
  const auto from = image(grad_out), filters = image(weight);
  const auto to = image<float>(out);
  convolution(to.size, filters.size, from.size, window, groups, algorithm)
      .input_grad(queue, from, filters, bias_view(bias, to.size[kC]), to);
}

float* channel_values(Array array, Index count) {
  const auto values = view<float>(array, {kC});
  require(values.size[kC] == count && (values.channels_adjacent() || !count),
          "expected one contiguous value a channel");
  return values.data;
}

void sum_channels(const Queue& queue, Array x, Array out) {
  const auto from = image(x);
  channel_sum(queue, from, channel_values(out, from.size[kC]));
}

void conv_weight_grad(const Queue& queue, Array x, Array grad_out, Array out, Optional bias_out,
                      WindowTuple window, Index groups, std::string_view algorithm) {
  const auto from = image(x), grad = image(grad_out);
  const auto to = image<float>(out);
  convolution(from.size, to.size, grad.size, window, groups, algorithm)
      .weight_grad(queue, from, grad, to, bias_out ? channel_values(*bias_out, grad.size[kC]) : nullptr);
}

std::tuple<const char*, const char*, Index> conv_plan(Array x, Array weight, const Shape& out_shape,
                                                      WindowTuple window, Index groups,
                                                      std::string_view algorithm) {
  const auto from = image(x), filters = image(weight);
  const Convolution problem = convolution(from.size, filters.size, out_shape, window, groups, algorithm);
  Arena needs;
  problem.forward({&needs}, from, filters, {}, c_ordered<float>(nullptr, out_shape));
  const auto [chosen, variant] = problem.describe();
  return {chosen, variant, needs.peak};
}

void multiply_matrices(const Queue& queue, Array a, Array b, Array out, float alpha, float beta) {
  const Gemm<float> g{matrix<const float>(a), matrix<const float>(b), matrix<float>(out), alpha, beta};
  require(g.a.rows == g.c.rows && g.b.columns == g.c.columns && g.a.columns == g.b.rows,
          "matrices differ in size");
  gemm(queue, g);
}

void require_same_planes(const Shape& x, const Shape& y) {
  require(x[kN] == y[kN] && x[kC] == y[kC], "arrays differ in batch or channels");
}

void pool_maxima(const Queue& queue, Array x, Array out, Optional indices, WindowTuple numbers) {
  const auto window = std::bit_cast<Window>(numbers);
  const auto from = image(x);
  const auto to = image<float>(out);
  require_same_planes(from.size, to.size);
  if (!to.count()) return;
  const auto where =
      indices ? image<std::int64_t>(*indices) : View<std::int64_t>{nullptr, to.size, to.stride};
  require(where.size == to.size && where.stride == to.stride, "arrays differ in shape or order");
  max_pool(queue,
           {from, to, where.data, window.rows(from.size, to.size), window.columns(from.size, to.size)});
}

void spread_maxima(const Queue& queue, Array grad_out, Array indices, Array out) {
  const auto from = image(grad_out);
  const auto where = image<const std::int64_t>(indices);
  const auto to = image<float>(out);
  require_same_planes(from.size, to.size);
  require(from.size == where.size, "indices and gradient differ in shape");
  max_pool_grad(queue, from, where, to);
}

const Span* spans(Table table, Index inputs, Index outputs) {
  require(table.size() == 3 * outputs, "expected a span an output");
  const auto* all = reinterpret_cast<const Span*>(table.data());
  require(std::all_of(all, all + outputs,
                      [&](Span s) { return 0 <= s.start && s.start <= s.stop && s.stop <= inputs; }),
          "a span lies outside the image");
  return all;
}

template <bool kBackward>
void pool_averages(const Queue& queue, Array x, Array out, Table rows, Table columns) {
  const auto from = image(x);
  const auto to = image<float>(out);
  require_same_planes(from.size, to.size);
  const Shape &inputs = kBackward ? to.size : from.size, &outputs = kBackward ? from.size : to.size;
  const AvgPool<float> pool{from, to, spans(rows, inputs[kH], outputs[kH]),
                            spans(columns, inputs[kW], outputs[kW])};
  kBackward ? avg_pool_grad(queue, pool) : avg_pool(queue, pool);
}

// The name and the compute capability of each GPU.
std::vector<std::tuple<std::string, int, int>> devices() {
  int count;
  check(cudaGetDeviceCount(&count));
  std::vector<std::tuple<std::string, int, int>> all;
  for (int device = 0; device < count; device++) {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device));
    all.emplace_back(properties.name, properties.major, properties.minor);
  }
  return all;
}

}  // namespace
}  // namespace convolt::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace convolt::cuda;
  module.def("devices", devices);
  module.def("conv_plan", conv_plan);
  module.def("conv", on_stream(conv));
  module.def("conv_input_grad", on_stream(conv_input_grad));
  module.def("conv_weight_grad", on_stream(conv_weight_grad));
  module.def("channel_sum", on_stream(sum_channels));
  module.def("gemm", on_stream(multiply_matrices));
  module.def("max_pool", on_stream(pool_maxima));
  module.def("max_pool_grad", on_stream(spread_maxima));
  module.def("avg_pool", on_stream(pool_averages<false>));
  module.def("avg_pool_grad", on_stream(pool_averages<true>));
}
