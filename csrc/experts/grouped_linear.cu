// A grouped matmul with no epilogue but the scatter of its rows.
//
// Reference: expert_linear in _ops/experts.
#include "experts/rows.cuh"

namespace stepgraph {
namespace {

using namespace grouped;

template <typename T>
struct StoreRows {
  GroupedRows y;

  STEPGRAPH_INLINE int start(const Groups& groups, Tile tile) const {
    return choice_of(groups, tile.row + lanes_row(), tile.end);
  }

  STEPGRAPH_INLINE void finish(WidePlan::Tile& d, Tile tile, int choice, Panel& buffer) const {
    const int place = place_of(y, tile.row + lanes_row(), choice);
    for_panels(d, [&](Accumulator& panel, int, int j) {
      scatter(buffer, rounded<T>(panel), y, place, tile.column + j * kSide);
    });
  }
};

}  // namespace

void grouped_linear(GroupedLinear op, GroupedRows y, Address stream) {
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch_rows<T, WidePlan>(op, StoreRows<T>{y}, stream);
  });
}

}  // namespace stepgraph
