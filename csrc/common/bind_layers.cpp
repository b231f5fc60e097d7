#include "common/bind.h"
#include "common/layers.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  using namespace py::literals;
  py::class_<Matrix>(module, "Matrix").def(py::init<std::int64_t, int>());

  py::class_<AddNorm>(module, "AddNorm")
      .def(py::init<Address, Address, Address, Address, Address, Address, Address, Address, Address,
                    Address, Address, Dtype, Dtype, bool>(),
           py::kw_only(), "x"_a = 0, "bias"_a = 0, "mask"_a = 0, "keep_scale"_a = 0,
           "residual"_a = 0, "sum"_a = 0, "weight"_a = 0, "shift"_a = 0, "statistics"_a = 0,
           "y_wide"_a = 0, "y_narrow"_a = 0, "narrow"_a = 0, "carried"_a = 0, "rms"_a = false);

  py::class_<NormNeighbours>(module, "NormNeighbours")
      .def(py::init<Address, unsigned, Address, Address, Address>());
  py::class_<ColumnSums>(module, "ColumnSums").def(py::init<Address, Address, int, int, Dtype>());

  py::class_<Rotary>(module, "Rotary")
      .def(py::init<Address, Address, Address, Address, Dtype, std::int64_t, std::int64_t, int, int,
                    int>());

  py::class_<Pool>(module, "Pool").def(py::init<int, int, int, int, int, int, int>());
  py::class_<BatchNorm>(module, "BatchNorm")
      .def(py::init<Address, Address, Address, Address, Address, Address, Address, Address, Address,
                    Dtype, Pool>(),
           py::kw_only(), "x"_a, "residual"_a = 0, "y"_a = 0, "weight"_a, "bias"_a = 0, "saved"_a,
           "alive"_a, "picked"_a, "position"_a, "dtype"_a, "pool"_a);

  py::enum_<Activation>(module, "Activation")
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("silu", Activation::silu);

  module.def("most_partial_rows", &most_partial_rows);
  module.def("finish_column_sums", &finish_column_sums);
  module.def("draw_mask", &draw_mask);
  module.def("add_norm_forward", &add_norm_forward);
  module.def("add_norm_backward", &add_norm_backward);
  module.def("partial_rows_of_columns", &partial_rows_of_columns);
  module.def("bias_activation_forward", &bias_activation_forward);
  module.def("bias_activation_backward", &bias_activation_backward);
  module.def("join_columns", &join_columns);
  module.def("rotary", &rotary);
  module.def("cross_entropy", &cross_entropy);
  module.def("batch_norm_scratch_rows", &batch_norm_scratch_rows);
  module.def("batch_norm_forward", &batch_norm_forward);
  module.def("batch_norm_backward", &batch_norm_backward);
});

}  // namespace stepgraph
