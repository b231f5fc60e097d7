#include "common/bind.h"
#include "gemm/matmul.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  py::class_<Linear>(module, "Linear")
      .def(py::init<Dtype, Address, Address, bool, int, int, int, Address, Address, int>());
  py::class_<Dropout>(module, "Dropout").def(py::init<Address, Address>());
  module.def("linear", &linear);
  module.def("linear_activation", &linear_activation);
  module.def("linear_times_slopes", &linear_times_slopes);
  module.def("linear_gate", &linear_gate);
  module.def("linear_gate_backward", &linear_gate_backward);

  py::class_<Classifier>(module, "Classifier")
      .def(py::init<Address, Address, int, int, int, Address, Address>());
  py::class_<ClassifierScratch>(module, "ClassifierScratch")
      .def_readonly("forward", &ClassifierScratch::forward)
      .def_readonly("dx", &ClassifierScratch::dx)
      .def_readonly("dweight", &ClassifierScratch::dweight)
      .def_readonly("dbias", &ClassifierScratch::dbias);
  module.def("classifier_scratch", &classifier_scratch);
  module.def("classifier_forward", &classifier_forward);
  module.def("classifier_dx", &classifier_dx);
  module.def("classifier_dweight", &classifier_dweight);
  module.def("classifier_dbias", &classifier_dbias);
});

}  // namespace stepgraph
