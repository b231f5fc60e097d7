#include "attention/attention.h"
#include "common/bind.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  using namespace py::literals;
  using Stride = std::int64_t;
  py::class_<Heads>(module, "Heads").def(py::init<Address, Stride, Stride, Stride>());
  py::class_<BooleanMask>(module, "BooleanMask")
      .def(py::init<Address, int, int, Stride, Stride, Stride, Stride>());

  py::class_<Attention>(module, "Attention")
      .def(py::init<Heads, Heads, Heads, Heads, Dtype, int, int, int, int, int, int, float, bool,
                    Address, int, int, Address, int, Address>(),
           "q"_a, "k"_a, "v"_a, "out"_a, py::kw_only(), "dtype"_a, "batches"_a, "heads"_a,
           "key_heads"_a, "queries"_a, "keys"_a, "width"_a, "scale"_a, "causal"_a, "mask"_a,
           "mask_batches"_a, "mask_heads"_a, "seed"_a, "dropped"_a, "log_sums"_a);
  py::class_<AttentionGradients>(module, "AttentionGradients")
      .def(py::init<Heads, Heads, Heads, Heads, Address, Address>(), "q"_a, "k"_a, "v"_a, "out"_a,
           py::kw_only(), "scratch"_a, "partials"_a);

  module.def("pack_attention_mask", &pack_attention_mask);
  module.def("attention_forward", &attention_forward);
  module.def("attention_backward", &attention_backward);
});

}  // namespace stepgraph
