#include "common/bind.h"
#include "norm/norm.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  using namespace py::literals;
  py::class_<AddNorm>(module, "AddNorm")
      .def(py::init<Address, Address, Address, Address, Address, Address, Address, Address, Address,
                    Address, Address, Address, Dtype, Dtype, bool>(),
           py::kw_only(), "x"_a = 0, "bias"_a = 0, "mask"_a = 0, "keep_scale"_a = 0,
           "residual"_a = 0, "sum"_a = 0, "weight"_a = 0, "shift"_a = 0, "statistics"_a = 0,
           "y_wide"_a = 0, "y_narrow"_a = 0, "normal"_a = 0, "narrow"_a = 0, "carried"_a = 0,
           "rms"_a = false);

  py::class_<NormNeighbours>(module, "NormNeighbours")
      .def(py::init<Address, unsigned, Address, Address, Address>());

  module.def("add_norm_forward", &add_norm_forward);
  module.def("add_norm_backward", &add_norm_backward);
});

}  // namespace stepgraph
