// How the results of matmul.cuh leave: through shared memory, by the copy engine.
#pragma once

#include "sm90/tiles.cuh"

namespace stepgraph::matmul {

struct Maps {
  CUtensorMap a, b, d, tail_a, tail_b, second;
};

// Writes a group's panels of D. Each warp sends its own rows, so none waits for another.
template <int kBuffers>
class Writer {
 public:
  STEPGRAPH_INLINE Writer(Panel* buffers, const Maps& maps) : buffers_(buffers), maps_(maps) {}

  STEPGRAPH_INLINE void put(const Operand& values, int row, int column) {
    send<false>(maps_.d, values, row, column);
  }
  STEPGRAPH_INLINE void put_second(const Operand& values, int row, int column) {
    send<false>(maps_.second, values, row, column);
  }
  // The copy engine adds them to what D holds.
  STEPGRAPH_INLINE void add(const Operand& values, int row, int column) {
    send<true>(maps_.d, values, row, column);
  }

  STEPGRAPH_INLINE void close() {
    if (sends()) finish_stores();
  }

 private:
  static STEPGRAPH_INLINE bool sends() { return threadIdx.x % 32 == 0; }

  template <bool kAdds>
  STEPGRAPH_INLINE void send(const CUtensorMap& map, const Operand& values, int row, int column) {
    Panel& panel = buffers_[count_++ % kBuffers];
    const int first = own_warp() % kGroupWarps * kWarpRows;
    if (sends()) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kBuffers - 1) : "memory");
    __syncwarp();
    write(panel, values);
    publish();
    __syncwarp();
    if (!sends()) return;
#define STEPGRAPH_SEND(instruction)                                                               \
  asm volatile(instruction ".bulk_group [%1, {%2, %3}], [%0]; cp.async.bulk.commit_group;" ::"r"( \
                   shared_address(panel.pieces[first])),                                          \
               "l"(&map), "r"(column), "r"(row + first)                                           \
               : "memory")
    if constexpr (kAdds) {
      STEPGRAPH_SEND("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add");
    } else {
      STEPGRAPH_SEND("cp.async.bulk.tensor.2d.global.shared::cta");
    }
#undef STEPGRAPH_SEND
  }

  Panel* buffers_;
  const Maps& maps_;
  unsigned count_ = 0;
};

}  // namespace stepgraph::matmul
