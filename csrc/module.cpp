// The one Python module, stepgraph._cuda. Each family of kernels binds itself in bind_*.cpp.
#include "common/bind.h"

PYBIND11_MODULE(_cuda, module) {
  module.doc() = "stepgraph's CUDA kernels. Private: they take raw addresses and check nothing.";
  module.attr("ARCHITECTURES") = STEPGRAPH_ARCHITECTURES;
  module.def("why_unusable", &stepgraph::why_unusable);
  module.def("has_hopper", &stepgraph::has_hopper);
  for (const auto bind : stepgraph::Binding::all()) bind(module);
}
