#include "common/bind.h"
#include "rotary/rotary.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  py::class_<Rotary>(module, "Rotary")
      .def(py::init<Address, Address, Address, Address, Dtype, std::int64_t, std::int64_t, int, int,
                    int>());
  module.def("rotary", &rotary);
});

}  // namespace stepgraph
