#include "batch_norm/batch_norm.h"
#include "common/bind.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  using namespace py::literals;
  py::class_<Pool>(module, "Pool").def(py::init<int, int, int, int, int, int, int>());
  py::class_<BatchNorm>(module, "BatchNorm")
      .def(py::init<Address, Address, Address, Address, Address, Address, Address, Address, Address,
                    Dtype, Pool, bool>(),
           py::kw_only(), "x"_a, "residual"_a = 0, "y"_a = 0, "weight"_a, "bias"_a = 0, "saved"_a,
           "alive"_a, "picked"_a, "position"_a, "dtype"_a, "pool"_a, "silu"_a);

  module.def("batch_norm_scratch_rows", &batch_norm_scratch_rows);
  module.def("batch_norm_forward", &batch_norm_forward);
  module.def("batch_norm_backward", &batch_norm_backward);
});

}  // namespace stepgraph
