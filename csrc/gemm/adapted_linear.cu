// A linear layer with a low-rank adapter, whose product joins the layer's own sums:
//
//   y = [x, low] [W, high]^T + bias
//
// So y is written once, and never read again for the adapter's share.
//
// Reference: adapted_linear in _ops/linear.
#include "gemm/linear.cuh"

namespace stepgraph {

void linear(Linear op, Address bias, Address y, Address stream) {
  using namespace matmul;
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_linear<T, WidePlan>(op, y, op.width, Store<T>{{}, as<const T>(bias), op.width}, stream);
  });
}

}  // namespace stepgraph
