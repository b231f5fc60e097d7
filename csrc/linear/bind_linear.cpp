#include "common/bind.h"
#include "linear/linear.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  module.def("partial_rows_of_columns", &partial_rows_of_columns);
  module.def("bias_activation_forward", &bias_activation_forward);
  module.def("bias_activation_backward", &bias_activation_backward);
  module.def("join_columns", &join_columns);
});

}  // namespace stepgraph
