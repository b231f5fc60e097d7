#include "common/bind.h"
#include "loss/loss.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  py::class_<CrossEntropy>(module, "CrossEntropy")
      .def(py::init<Address, Address, Address, Address, Address, Address, Address, int,
                    std::int64_t, float, float>());
  module.def("cross_entropy", &cross_entropy);
});

}  // namespace stepgraph
