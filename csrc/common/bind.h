// Lets a file add its functions to the module: `static Binding binding([](py::module_& m) {...});`
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "common/api.h"

namespace py = pybind11;

// A Dtype arrives as its number.
template <>
struct py::detail::type_caster<stepgraph::Dtype> {
  PYBIND11_TYPE_CASTER(stepgraph::Dtype, py::detail::const_name("int"));
  bool load(py::handle source, bool) {
    value = static_cast<stepgraph::Dtype>(source.cast<int>());
    return true;
  }
};

namespace stepgraph {

struct Binding {
  using Function = void (*)(py::module_&);
  explicit Binding(Function function) { all().push_back(function); }
  static std::vector<Function>& all() {
    static std::vector<Function> functions;
    return functions;
  }
};

}  // namespace stepgraph
