// How the results of matmul.cuh leave: through shared memory, by the copy engine.
#pragma once

#include "sm90/tiles.cuh"

namespace stepgraph::matmul {

struct Maps {
  CUtensorMap a, b, d, tail_a, tail_b, second;
};

// A quarter of an Operand: 16 columns. Pair k lies in the row own_row() + 8 * (k % 2), from the
// column own_column() + 8 * (k / 2) on.
using Strip = Pack<unsigned, 4>;
constexpr int kStripWidth = 16, kPanelStrips = kSide / kStripWidth;

// Writes a group's part of D. Each warp sends its own rows, so none waits for another. An epilogue
// gives it either whole panels or strips.
template <int kBuffers>
class Writer {
 public:
  STEPGRAPH_INLINE Writer(Panel* buffers, const Maps& maps) : buffers_(buffers), maps_(maps) {}

  STEPGRAPH_INLINE void put(const Operand& values, int row, int column) {
    whole<false>(maps_.d, values, row, column);
  }
  STEPGRAPH_INLINE void put_second(const Operand& values, int row, int column) {
    whole<false>(maps_.second, values, row, column);
  }
  // The copy engine adds them to what D holds.
  STEPGRAPH_INLINE void add(const Operand& values, int row, int column) {
    whole<true>(maps_.d, values, row, column);
  }

  // A panel's strips come in order.
  STEPGRAPH_INLINE void put(Strip values, int row, int column) {
    const int index = unsigned(column) / kStripWidth % kPanelStrips;
    if (index == 0) await_sends<0>();
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(values.at[0]),
        "r"(values.at[1]), "r"(values.at[2]), "r"(values.at[3]), "r"(matrix_row(*buffers_, index))
        : "memory");
    if (index == kPanelStrips - 1)
      send<false>(maps_.d, *buffers_, row, column - index * kStripWidth);
  }

  STEPGRAPH_INLINE void close() {
    if (sends()) finish_stores();
  }

 private:
  static STEPGRAPH_INLINE bool sends() { return threadIdx.x % 32 == 0; }

  template <bool kAdds>
  STEPGRAPH_INLINE void whole(const CUtensorMap& map, const Operand& values, int row, int column) {
    Panel& panel = buffers_[count_++ % kBuffers];
    await_sends<kBuffers - 1>();
    write(panel, values);
    send<kAdds>(map, panel, row, column);
  }

  // Until all but the last `kPending` have left their buffers.
  template <int kPending>
  static STEPGRAPH_INLINE void await_sends() {
    if (sends()) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
    __syncwarp();
  }

  template <bool kAdds>
  static STEPGRAPH_INLINE void send(const CUtensorMap& map, const Panel& panel, int row,
                                    int column) {
    const int first = own_warp() % kGroupWarps * kWarpRows;
    publish();
    __syncwarp();
#define STEPGRAPH_SEND(instruction)                                                               \
  asm volatile(instruction ".bulk_group [%1, {%2, %3}], [%0]; cp.async.bulk.commit_group;" ::"r"( \
                   shared_address(panel.pieces[first])),                                          \
               "l"(&map), "r"(column), "r"(row + first)                                           \
               : "memory")
    if (sends()) {
      if constexpr (kAdds) {
        STEPGRAPH_SEND("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add");
      } else {
        STEPGRAPH_SEND("cp.async.bulk.tensor.2d.global.shared::cta");
      }
    }
#undef STEPGRAPH_SEND
    __syncwarp();
  }

  Panel* buffers_;
  const Maps& maps_;
  unsigned count_ = 0;
};

}  // namespace stepgraph::matmul
