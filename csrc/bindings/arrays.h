// NumPy arrays as views. Callers have checked their arguments; these checks only keep a mistake there from
// reaching memory that is not the array's.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <bit>
#include <optional>

#include "core/conv.h"

namespace convolt::bindings {

namespace py = pybind11;
using Array = const py::array&;
using Optional = const std::optional<py::array>&;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Arrays of fewer than four dimensions get leading ones. `Element` is const for an input.
template <class Element>
View<Element> view(Array array, Index rank = 4, bool any_address = false) {
  if (!py::isinstance<py::array_t<std::remove_const_t<Element>, 0>>(array))
    throw py::type_error("arrays differ in dtype");
  require(array.ndim() == rank, "an array has the wrong number of dimensions");
  require(std::is_const_v<Element> || array.writeable(), "a result is read-only");
  View<Element> result{static_cast<Element*>(const_cast<void*>(array.data())), {1, 1, 1, 1}, {}};
  std::size_t bits = any_address ? 0 : reinterpret_cast<std::size_t>(result.data);
  for (Index i = 0; i < rank; i++) {
    const Index stride = array.shape()[i] > 1 ? array.strides()[i] : 0;
    result.size[4 - rank + i] = array.shape()[i];
    result.stride[4 - rank + i] = stride / Index(sizeof(Element));
    bits |= stride;
  }
  require(bits % sizeof(Element) == 0 || !result.count(), "an array is not aligned");
  return result;
}

// A factor may lie at any address, as weights in a memory-mapped file do.
template <class Element>
Matrix<Element> matrix(Array array) {
  const View<Element> v = view<Element>(array, 2, std::is_const_v<Element>);
  return {v.data, v.size[kH], v.size[kW], v.stride[kH], v.stride[kW]};
}

// The elements of `array`, which has the shape and order of `model`.
template <class Element>
Element* like(Array model, Array array) {
  if (!py::isinstance<py::array_t<std::remove_const_t<Element>, 0>>(array))
    throw py::type_error("arrays differ in dtype");
  require(std::is_const_v<Element> || array.writeable(), "a result is read-only");
  bool alike = array.ndim() == model.ndim();
  for (Index i = 0; alike && i < model.ndim(); i++) {
    alike = array.shape(i) == model.shape(i) &&
            (model.shape(i) == 1 || !model.size() ||
             array.strides(i) * model.itemsize() == model.strides(i) * array.itemsize());
  }
  require(alike, "arrays differ in shape or order");
  return static_cast<Element*>(const_cast<void*>(array.data()));
}

template <class Element>
Element* like(Array model, Optional array) {
  return array ? like<Element>(model, *array) : nullptr;
}

// The number of elements of an array that has no gaps.
inline Index dense_size(Array array) {
  Index span = array.itemsize();
  for (Index i = 0; i < array.ndim(); i++)
    span += (array.shape(i) - 1) * std::max<Index>(array.strides(i), 0);
  require(!array.size() || span == array.nbytes(), "an array has gaps");
  return array.size();
}

// One contiguous value a channel.
template <class Element>
Element* vector(Array array, Index count) {
  const View<Element> v = view<Element>(array, 1);
  require(v.size[kW] == count && (count <= 1 || v.stride[kW] == 1),
          "expected one contiguous value a channel");
  return v.data;
}

// pybind11's own conversion reads a named tuple through its methods, which is a tenth of a tiny call.
inline Window window_of(const py::tuple& tuple) {
  std::array<Index, 8> numbers;
  require(tuple.size() == numbers.size(), "a window has eight numbers");
  for (std::size_t i = 0; i < numbers.size(); i++) numbers[i] = tuple[i].cast<Index>();
  return std::bit_cast<Window>(numbers);
}

// Calls `body.operator()<T>()` for the element type of `array`.
template <class Body>
auto with_type(Array array, Body body) {
  return array.itemsize() == sizeof(float) ? body.template operator()<float>()
                                           : body.template operator()<double>();
}

// Calls `function` without the GIL, once its arguments have been worked out with it.
template <class Function, class... Arguments>
auto released(Function function, const Arguments&... arguments) {
  const py::gil_scoped_release release;
  return std::invoke(function, arguments...);
}

py::array empty(std::vector<Index> shape, Array model, bool channels_last, bool indices);
void bind_convolution(py::module_& module);
void bind_layers(py::module_& module);

}  // namespace convolt::bindings
