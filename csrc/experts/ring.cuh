// What the grouped matmuls share. They are built like sm90/matmul.cuh, but the copy engine can
// neither gather rows nor stop at a group's end. So a whole group of warps feeds the ring, 16 bytes
// a thread, and the warps that multiply store their results themselves.
//
// Invariants
//   - An element's sum has a fixed order, whichever block computes it: reruns match bit for bit.
//   - Whatever `ends` holds, no row outside [0, rows) is touched.
#pragma once

#include "experts/grouped.h"
#include "gemm/linear.cuh"

namespace stepgraph::grouped {

using namespace matmul;

constexpr int kThreads = (kGroups + 1) * kGroupThreads;

STEPGRAPH_INLINE int own_lane() { return threadIdx.x % 32; }

// A warp moves 16 rows of a panel. Each lane looks after this one.
STEPGRAPH_INLINE int lanes_row() {
  return threadIdx.x / 32 % kGroupWarps * kWarpRows + own_lane() % 16;
}

STEPGRAPH_INLINE int end_of(const Groups& groups, int group) {
  if (group < 0) return 0;
  const long long end = __ldg(as<const long long>(groups.ends) + group);
  return static_cast<int>(max(0ll, min(end, static_cast<long long>(groups.rows))));
}

// -1 from `end` on.
STEPGRAPH_INLINE int choice_of(const Groups& groups, int row, int end) {
  if (row >= end) return -1;
  return __ldg(as<const int>(groups.order) + 2ll * row);
}

STEPGRAPH_INLINE int place_of(const GroupedRows& matrix, int row, int choice) {
  return choice < 0 ? -1 : matrix.share ? choice / matrix.share : row;
}

// Calls body(shared address, global address, whether it exists) for this thread's four 16-byte
// pieces of each of kCount panels that lie side by side from `column` on. `place` is that of
// lanes_row(), or -1.
template <int kCount, typename Body>
STEPGRAPH_INLINE void for_pieces(const Panel* panels, const GroupedRows& matrix, int place,
                                 int column, Body body) {
  const unsigned piece = threadIdx.x % 8, row = threadIdx.x % 32 / 8;
  const unsigned own = shared_address(panels) +
                       (threadIdx.x / 32 % kGroupWarps * kWarpRows + row) * 128 +
                       (piece ^ row) * 16;
  column += piece * 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int from = __shfl_sync(0xffffffffu, place, row + 4 * i);
    auto* first = as<std::uint16_t>(matrix.at) + column + std::int64_t{max(from, 0)} * matrix.width;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      body((own ^ i % 2 * 64) + i * 4 * 128 + j * sizeof(Panel), first + j * kSide,
           from >= 0 && column + j * kSide < matrix.width);
    }
  }
}

// What does not exist is read as zeros.
template <int kCount>
STEPGRAPH_INLINE void gather(Panel* panels, const GroupedRows& matrix, int place, int column) {
  for_pieces<kCount>(panels, matrix, place, column, [](unsigned piece, void* source, bool exists) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
            piece),
        "l"(source), "r"(unsigned{exists})
        : "memory");
  });
}

// Through shared memory, so that each row leaves as one whole line.
STEPGRAPH_INLINE void scatter(Panel& buffer, const Operand& values, const GroupedRows& matrix,
                              int place, int column) {
  __syncwarp();
  write(buffer, values);
  __syncwarp();
  for_pieces<1>(&buffer, matrix, place, column, [](unsigned piece, void* target, bool exists) {
    const uint4 value = *static_cast<const uint4*>(__cvta_shared_to_generic(piece));
    if (exists) __stwb(static_cast<uint4*>(target), value);
  });
}

template <typename P>
struct Ring {
  struct Stage {
    Panel a[P::kBlockDown], b[P::kAcross];
  } stages[P::kStages];
  Panel results[kGroups];
  Barrier filled[P::kStages], emptied[P::kStages], turn[kGroups];

  STEPGRAPH_INLINE void start() {
    for (Barrier& barrier : filled) barrier.start(kGroupThreads + 1);
    for (Barrier& barrier : emptied) barrier.start(kGroupWarps * (P::kTurns ? 1 : kGroups));
    for (Barrier& barrier : turn) barrier.start(kGroupWarps);
    publish();
  }

  // All feeding threads call it. In `load(stage, filled)` they gather, and one of them arrives.
  template <typename Load>
  STEPGRAPH_INLINE void fill(unsigned& position, Load load) {
    const int slot = position % P::kStages;
    emptied[slot].wait(position++ / P::kStages + 1);
    load(stages[slot], filled[slot]);
    asm volatile(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(filled[slot].address())
        : "memory");
  }

  STEPGRAPH_INLINE void await(unsigned position) {
    filled[position % P::kStages].wait(position / P::kStages);
  }

  // Adds the products of the next `steps` stages to d; there is at least one.
  template <typename T, bool kTransposedA, bool kTransposedB>
  STEPGRAPH_INLINE void multiply(typename P::Tile& d, unsigned& position, int steps, int group) {
    const auto release = [&](unsigned used) {
      if (own_lane() == 0) emptied[used % P::kStages].arrive();
    };
    const int first_panel = P::kTurns ? 0 : group * P::kDown;
    pin(d);
    int step = 0;
#pragma unroll 1
    do {
      const Stage& stage = stages[position % P::kStages];
      await(position);
      begin_products(d);
#pragma unroll
      for (int part = 0; part < kSide / 16; ++part) {
#pragma unroll
        for (int i = 0; i < P::kDown; ++i) {
          multiply_row<T, kTransposedA, kTransposedB>(
              d[i], part_of<kTransposedA>(stage.a[first_panel + i], part),
              part_of<kTransposedB>(stage.b[0], part));
        }
      }
      end_products();
      await_products<1>();
      if (step > 0) release(position - 1);
      ++position;
    } while (++step < steps);
    if (P::kTurns && own_lane() == 0) turn[1 - group].arrive();
    await_products(d);
    release(position - 1);
  }
};

// The last group of warps feeds, and gives most of its registers to the others.
template <int kFeedRegisters, typename Feed, typename Multiply>
STEPGRAPH_INLINE void take_roles(Feed feed, Multiply multiply) {
  __syncthreads();
  const int group = own_warp() / kGroupWarps;
  if (group == kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFeedRegisters));
    feed();
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - kFeedRegisters) / kGroups));
    multiply(group);
  }
}

template <typename Shared, typename... Parameters, typename... Arguments>
void launch_on_all(void (*kernel)(Parameters...), Address stream, Arguments... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "grouped matmul");
  kernel<<<multiprocessors(), kThreads, sizeof(Shared), as_stream(stream)>>>(arguments...);
  check_launch("grouped matmul");
}

}  // namespace stepgraph::grouped
