#include "common/bind.h"
#include "common/matrix.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  py::class_<Matrix>(module, "Matrix").def(py::init<std::int64_t, int>());
  py::class_<ColumnSums>(module, "ColumnSums").def(py::init<Address, Address, int, int, Dtype>());
  py::enum_<Activation>(module, "Activation")
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("relu", Activation::relu)
      .value("silu", Activation::silu)
      .value("squared_relu", Activation::squared_relu);

  module.def("most_partial_rows", &most_partial_rows);
  module.def("finish_column_sums", &finish_column_sums);
  module.def("draw_mask", &draw_mask);
});

}  // namespace stepgraph
