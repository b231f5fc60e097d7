#include "common/bind.h"
#include "experts/grouped.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  py::class_<Groups>(module, "Groups").def(py::init<Address, Address, int, int>());
  py::class_<GroupedRows>(module, "GroupedRows").def(py::init<Address, int, int>());
  py::class_<GroupedLinear>(module, "GroupedLinear")
      .def(py::init<Dtype, Groups, GroupedRows, Address, bool, int, Address, GroupedRows,
                    Address>());
  module.def("grouped_linear", &grouped_linear);
  module.def("grouped_gate", &grouped_gate);
  module.def("grouped_gate_backward", &grouped_gate_backward);
  module.def("grouped_outer", &grouped_outer);
});

}  // namespace stepgraph
