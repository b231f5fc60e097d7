// A linear layer with a low-rank adapter, whose product joins the layer's own sums:
//
//   y = [x, low] [W, high]^T + bias
//
// So y is written once, and never read again for the adapter's share.
//
// Reference: adapted_linear in _ops/linear.
#include "gemm/linear.cuh"

namespace stepgraph {
namespace {

using namespace matmul;

using P = WidePlan;

template <typename T>
struct AddBias {
  const T* bias;
  int width;

  STEPGRAPH_INLINE Nothing start(P::Tile& tile, Place place) const {
    start_from_bias<P>(tile, bias, place.column, width);
    return {};
  }

  template <typename Writer>
  STEPGRAPH_INLINE void finish(P::Tile& tile, Place place, Nothing, Writer& writer) const {
    for_panels(tile, [&](Accumulator& panel, int i, int j) {
      writer.put(rounded<T>(panel), place.row + i * kSide, place.column + j * kSide);
    });
  }
};

}  // namespace

void linear(Linear op, Address bias, Address y, Address stream) {
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_linear<T, P>(op, y, op.width, AddBias<T>{as<const T>(bias), op.width}, stream);
  });
}

}  // namespace stepgraph
