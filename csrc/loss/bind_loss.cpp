#include "common/bind.h"
#include "loss/loss.h"

namespace stepgraph {

static Binding binding([](py::module_& module) { module.def("cross_entropy", &cross_entropy); });

}  // namespace stepgraph
