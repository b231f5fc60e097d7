#include "batch_norm/batch_norm.h"
#include "common/bind.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  using namespace py::literals;
  py::class_<Pool>(module, "Pool").def(py::init<int, int, int, int, int, int, int>());
  py::class_<BatchNorm>(module, "BatchNorm")
      .def(py::init<Address, Address, Address, Address, Address, Address, Address, Address, Dtype,
                    Pool, bool>(),
           py::kw_only(), "x"_a, "residual"_a = 0, "y"_a = 0, "bias"_a = 0, "saved"_a,
           "alive"_a = 0, "picked"_a = 0, "position"_a = 0, "dtype"_a, "pool"_a, "silu"_a);

  module.def("batch_norm_scratch_rows", &batch_norm_scratch_rows);
  module.def("batch_norm_statistics", &batch_norm_statistics);
  module.def("batch_norm_apply", &batch_norm_apply);
  module.def("batch_norm_backward", &batch_norm_backward);
});

}  // namespace stepgraph
