#include "common/bind.h"
#include "quantized/quantized.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  py::class_<QuantizedRows>(module, "QuantizedRows")
      .def(py::init<Address, int, int, int, int, Dtype, std::array<float, 16>>());
  module.def("dequantize", &dequantize);
});

}  // namespace stepgraph
