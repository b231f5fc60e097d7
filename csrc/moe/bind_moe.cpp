#include "common/bind.h"
#include "moe/moe.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  py::class_<Routing>(module, "Routing").def(py::init<std::int64_t, int, int, std::int64_t>());
  py::enum_<Renormalize>(module, "Renormalize")
      .value("none", Renormalize::none)
      .value("before", Renormalize::before)
      .value("after", Renormalize::after);
  py::class_<Route>(module, "Route")
      .def(py::init<Address, Address, Address, Address, Address, Renormalize>());

  module.def("moe_route_scratch", &moe_route_scratch);
  module.def("moe_route", &moe_route);
  module.def("moe_route_backward", &moe_route_backward);
  module.def("moe_scatter", &moe_scatter);
  module.def("moe_gather", &moe_gather);
});

}  // namespace stepgraph
