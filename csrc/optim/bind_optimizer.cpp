#include "common/bind.h"
#include "optim/optimizer.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  using namespace py::literals;
  module.attr("NORM_PARTIALS") = kNormPartials;

  py::enum_<Width>(module, "Width")
      .value("fp32", Width::fp32)
      .value("bf16", Width::bf16)
      .value("int8", Width::int8);

  py::class_<Segment>(module, "Segment")
      .def(
          py::init<Address, Address, Address, Address, Address, Address, std::int64_t, std::int64_t,
                   std::int64_t, int, int, Dtype, Dtype, Dtype, Width, bool, bool, bool>(),
          py::kw_only(), "master"_a = 0, "m"_a = 0, "v"_a = 0, "copy"_a = 0, "m_exponents"_a = 0,
          "v_exponents"_a = 0, "count"_a, "first"_a = 0, "offset"_a = 0, "group"_a = 0,
          "shared_row"_a = -1, "gradient_type"_a, "copy_type"_a = 0, "norm_type"_a = 0,
          "width"_a = Width::fp32, "split"_a = false, "adapt"_a = false, "counted"_a = true);

  py::class_<Table>(module, "Table")
      .def(py::init<std::vector<Segment>>())
      .def("image", [](const Table& table) { return py::bytes(table.image()); })
      .def("place", &Table::place)
      .def("set_gradients", &Table::set_gradients)
      .def("squared_norm", &Table::squared_norm)
      .def("gather", &Table::gather);

  py::enum_<Rule>(module, "Rule")
      .value("lamb", Rule::lamb)
      .value("adam", Rule::adam)
      .value("adamw", Rule::adamw)
      .value("sgd", Rule::sgd);

  py::class_<Options>(module, "Options")
      .def(py::init<Rule, bool, double, bool>(), py::kw_only(), "rule"_a, "nesterov"_a,
           "max_norm"_a, "own_steps"_a);

  module.def("update", &update);
  module.def("finish_lamb", &finish_lamb);
});

}  // namespace stepgraph
