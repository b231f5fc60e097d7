#include "attention/attention.h"
#include "common/bind.h"

namespace stepgraph {

static Binding binding([](py::module_& module) {
  using namespace py::literals;
  using Stride = std::int64_t;
  py::class_<Heads>(module, "Heads").def(py::init<Address, Stride, Stride, Stride>());
  py::class_<DenseMask>(module, "DenseMask")
      .def(py::init<Address, Stride, Stride, Stride, Stride>());
  py::class_<BiasTiles>(module, "BiasTiles")
      .def(py::init<Address, bool, unsigned, Stride, Stride, Stride, Stride>());

  py::class_<AttentionMask>(module, "AttentionMask")
      .def(py::init<int, int, int, int, bool, int, int, Address, Address, int, Address, Address,
                    Address, Address, Address>(),
           "batches"_a, "heads"_a, "queries"_a, "keys"_a, py::kw_only(), "causal"_a,
           "alternatives"_a, "terms"_a, "ranges"_a, "labels"_a, "slots"_a, "codes"_a, "shared"_a,
           "stored"_a, "visits"_a, "turns"_a);
  py::class_<ScoreChanges>(module, "ScoreChanges")
      .def(py::init<bool, BiasTiles, float, float, bool, bool, Address>(), py::kw_only(), "any"_a,
           "bias"_a, "cap"_a, "fill"_a, "fill_replaces_product"_a, "fill_replaces_bias"_a,
           "sinks"_a);
  py::class_<Attention>(module, "Attention")
      .def(py::init<Heads, Heads, Heads, Heads, Dtype, int, int, int, int, int, int, int, float,
                    AttentionMask, ScoreChanges, Address, int, Address, Address>(),
           "q"_a, "k"_a, "v"_a, "out"_a, py::kw_only(), "dtype"_a, "batches"_a, "heads"_a,
           "key_heads"_a, "queries"_a, "keys"_a, "width"_a, "value_width"_a, "scale"_a, "mask"_a,
           "changes"_a, "seed"_a, "dropped"_a, "log_sums"_a, "bases"_a);
  py::class_<AttentionGradients>(module, "AttentionGradients")
      .def(py::init<Heads, Heads, Heads, Heads, int, Address, Address, Address, BiasTiles,
                    Address>(),
           "q"_a, "k"_a, "v"_a, "out"_a, py::kw_only(), "splits"_a, "scratch"_a, "relay"_a,
           "partials"_a, "transposed_bias"_a, "bias"_a);

  module.def("attention_dropout_threshold", &attention_dropout_threshold);
  module.def("attention_tiles_of_blocks", &attention_tiles_of_blocks);
  module.def("map_attention_tiles", &map_attention_tiles);
  module.def("attention_forward", &attention_forward);
  module.def("attention_backward", &attention_backward);
});

}  // namespace stepgraph
