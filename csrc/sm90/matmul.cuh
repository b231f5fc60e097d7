// A matmul for Hopper, D = A B^T in 16 bits with fp32 sums, for the things that cuBLAS lacks: an
// epilogue of our own, sizes that are read from device memory, and a second product in its sums.
//
// Launch: a block on every SM, which works through its share of the tiles. One thread feeds a ring
//   of stages with TMA, and two groups of four warps multiply. Two blocks form a cluster: their
//   tiles lie above one another, and each loads half of B for both.
//
// Invariants
//   - What lies outside a matrix is read as zeros and not written, so any size will do.
//   - An element's sum has a fixed order: reruns match bit for bit.
//   - No cluster waits for another.
#pragma once

#include "sm90/epilogues.cuh"
#include "sm90/products.cuh"

#if !STEPGRAPH_HOPPER
#pragma nv_diag_suppress declared_but_not_referenced  // the kernel is empty
#endif

namespace stepgraph::matmul {

template <typename P>
struct Shared {
  struct Stage {
    Panel a[P::kBlockDown], b[P::kAcross];
  } stages[P::kStages];
  Panel results[kGroups][P::kBuffers];
  Barrier filled[P::kStages], emptied[P::kStages], turn[kGroups];
};

STEPGRAPH_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

STEPGRAPH_INLINE void arrive_in_block(Barrier& barrier, int block) {
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(barrier.address()),
      "r"(block)
      : "memory");
}

STEPGRAPH_INLINE void load_box(void* target, const CUtensorMap& map, int column, int row,
                               Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address())
      : "memory");
}

STEPGRAPH_INLINE void load_box_for_cluster(void* target, const CUtensorMap& map, int column,
                                           int row, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address()),
      "h"(std::uint16_t{(1 << kCluster) - 1})
      : "memory");
}

template <typename P, bool kTransposedA, bool kTransposedB>
STEPGRAPH_INLINE void feed(Shared<P>& shared, const Maps& maps, const Schedule<P>& schedule) {
  const int half = blockIdx.x % kCluster;
  unsigned position = 0;
  schedule.for_each([&](Place place, int first, int steps) {
#pragma unroll 1
    for (int step = first; step < first + steps; ++step, ++position) {
      const bool tail = step >= schedule.main_steps();
      const CUtensorMap &a = tail ? maps.tail_a : maps.a, &b = tail ? maps.tail_b : maps.b;
      const int k = (tail ? step - schedule.main_steps() : step) * kSide;
      const int slot = position % P::kStages;
      auto& stage = shared.stages[slot];
      Barrier& filled = shared.filled[slot];
      shared.emptied[slot].wait(position / P::kStages + 1);
      filled.arrive_expecting(sizeof(stage));
      if constexpr (kTransposedA) {
#pragma unroll
        for (int i = 0; i < P::kBlockDown; ++i) {
          load_box(&stage.a[i], a, place.row + i * kSide, k, filled);
        }
      } else {
        load_box(stage.a, a, k, place.row, filled);
      }
      if constexpr (kTransposedB) {
        static_assert(P::kAcross % kCluster == 0);
#pragma unroll
        for (int j = 0; j < P::kAcross; j += kCluster) {
          const int column = schedule.column_of(place, (j + half) * kSide);
          load_box_for_cluster(&stage.b[j + half], b, column, k, filled);
        }
      } else {
        const int skipped = half * P::kColumns / kCluster;
        load_box_for_cluster(stage.b[skipped / kSide].pieces[skipped % kSide], b, k,
                             schedule.column_of(place, skipped), filled);
      }
    }
  });
}

// A group's way through the ring.
template <typename T, typename P, bool kTransposedA, bool kTransposedB>
struct Multiplier {
  Shared<P>& shared;
  int first_panel;
  int last_parts;  // how many 16s of the depth a tile's last step has
  unsigned position = 0;

  // Starts a tile's products, and calls meanwhile(step) while each step's run.
  template <typename Meanwhile>
  STEPGRAPH_INLINE void start(typename P::Tile& d, int steps, Meanwhile meanwhile) {
    pin(d);
    int step = 0;
#pragma unroll 1
    do {
      shared.filled[position % P::kStages].wait(position / P::kStages);
      if (step + 1 == steps && last_parts <= 2) {
        issue<2>(d);
      } else {
        issue<kSide / 16>(d);
      }
      await_products<1>();
      if (step > 0) release();
      ++position;
      meanwhile(step);
    } while (++step < steps);
  }

  STEPGRAPH_INLINE void finish(typename P::Tile& d) {
    await_products(d);
    release();
  }

 private:
  template <int kParts>
  STEPGRAPH_INLINE void issue(typename P::Tile& d) {
    const auto& stage = shared.stages[position % P::kStages];
    begin_products(d);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < P::kDown; ++i) {
        multiply_row<T, kTransposedA, kTransposedB>(
            d[i], part_of<kTransposedA>(stage.a[first_panel + i], part),
            part_of<kTransposedB>(stage.b[0], part));
      }
    }
    end_products();
  }

  STEPGRAPH_INLINE void release() {
    const int lane = threadIdx.x % 32;
    if (lane < kCluster) arrive_in_block(shared.emptied[(position - 1) % P::kStages], lane);
  }
};

template <typename P, typename Multiplier, typename Epilogue>
STEPGRAPH_INLINE void multiply(Multiplier products, Writer<P::kBuffers>& writer,
                               const Schedule<P>& schedule, const Epilogue& epilogue, int group) {
  auto& turn = products.shared.turn;
  unsigned tiles = 0;
  schedule.for_each([&](Place place, int, int steps) {
    const unsigned tile = tiles++;
    if (P::kTurns && tile % kGroups != group) {
      products.position += steps;
      return;
    }
    place.row += products.first_panel * kSide;
    typename P::Tile d;
    const auto fetched = epilogue.start(d, place);
    // Without this wait, a stage's phase could be mistaken for one two rounds later.
    if (P::kTurns && tile > 0) turn[group].wait((tile - 1) / kGroups);
    products.start(d, steps, [](int) {});
    if (P::kTurns && threadIdx.x % 32 == 0) turn[1 - group].arrive();
    products.finish(d);
    epilogue.finish(d, place, fetched, writer);
  });
}

// For a Trailing epilogue.
template <typename T, typename Multiplier, typename Epilogue>
STEPGRAPH_INLINE void multiply_ahead(Multiplier products, Writer<WidePlan::kBuffers>& writer,
                                     const Schedule<WidePlan>& schedule, const Epilogue& epilogue,
                                     int group) {
  Held held;
  Place last{};
  int done = Epilogue::kSlices;
  schedule.for_each([&](Place place, int, int steps) {
    place.row += products.first_panel * kSide;
    WidePlan::Tile d;
    epilogue.start(d, place);
    // Evenly spread. The second group's slices fall between the first's, so that one multiplies.
    products.start(d, steps, [&](int step) {
#pragma unroll 1
      while ((2 * done + group) * steps < 2 * (step + 1) * Epilogue::kSlices)
        epilogue.slice(done++, held, last, writer);
    });
    products.finish(d);
    held.take<T>(d), last = place, done = 0;
  });
#pragma unroll 1
  while (done < Epilogue::kSlices) epilogue.slice(done++, held, last, writer);
}

template <typename T, typename P, bool kTransposedA, bool kTransposedB, typename Epilogue>
__global__ void __launch_bounds__((kGroups + 1) * kGroupThreads, 1)
    matmul_kernel(const __grid_constant__ Maps maps, const Shape shape,
                  const __grid_constant__ Epilogue epilogue) {
#if STEPGRAPH_HOPPER
  extern __shared__ Panel memory[];
  auto& shared = *reinterpret_cast<Shared<P>*>(memory);
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.filled) barrier.start(1);
    for (Barrier& barrier : shared.emptied) {
      barrier.start(kCluster * kGroupWarps * (P::kTurns ? 1 : kGroups));
    }
    for (Barrier& barrier : shared.turn) barrier.start(kGroupWarps);
    publish();
    asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&maps.a), "l"(&maps.b));
  }
  const Schedule<P> schedule(shape);
  sync_cluster();
  const int warp = own_warp(), group = warp / kGroupWarps;
  if (group == kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp % kGroupWarps == 0 && elected()) {
      feed<P, kTransposedA, kTransposedB>(shared, maps, schedule);
    }
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    const int last_parts = shape.tail_depth ? (shape.tail_depth - 1) % kSide / 16 + 1 : kSide / 16;
    const Multiplier<T, P, kTransposedA, kTransposedB> products{
        shared, P::kTurns ? 0 : group * P::kDown, last_parts};
    Writer<P::kBuffers> writer(shared.results[group], maps);
    if constexpr (std::is_base_of_v<Trailing, Epilogue>) {
      multiply_ahead<T>(products, writer, schedule, epilogue, group);
    } else {
      multiply(products, writer, schedule, epilogue, group);
    }
    writer.close();
  }
  sync_cluster();  // the other block may still arrive at this one's barriers
#endif
}

template <typename T>
CUtensorMap tensor_map(Stored matrix, int box_rows) {
  if (!matrix.at) return {};
  const auto wide = [](int x) { return static_cast<cuuint64_t>(x); };
  const cuuint64_t sizes[] = {wide(matrix.width), wide(matrix.rows)};
  const cuuint64_t pitch = 2 * wide(matrix.pitch);
  const cuuint32_t box[] = {kSide, static_cast<cuuint32_t>(box_rows)};
  const auto type = std::is_same_v<T, __half> ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                              : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  return encode_map(matrix.at, 2, sizes, &pitch, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, type);
}

// A is [rows][depth] and B is [columns][depth], unless transposed; the tail's lie likewise. No size
// is 0.
template <typename T, typename P, bool kTransposedA, bool kTransposedB, typename Epilogue>
void launch(const Matrices& m, Shape shape, Epilogue epilogue, Address stream) {
  const auto kernel = matmul_kernel<T, P, kTransposedA, kTransposedB, Epilogue>;
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<P>)),
      "matmul");
  const int of_a = kTransposedA ? kSide : P::kBlockDown * kSide;
  const int of_b = kTransposedB ? kSide : P::kColumns / kCluster;
  const Maps maps{tensor_map<T>(m.a, of_a),      tensor_map<T>(m.b, of_b),
                  tensor_map<T>(m.d, kWarpRows), tensor_map<T>(m.tail_a, of_a),
                  tensor_map<T>(m.tail_b, of_b), tensor_map<T>(m.second, kWarpRows)};
  shape.band = band_of<P>(shape);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {kCluster, 1, 1};
  const cudaLaunchConfig_t config{dim3(clusters() * kCluster),
                                  dim3((kGroups + 1) * kGroupThreads),
                                  sizeof(Shared<P>),
                                  as_stream(stream),
                                  &cluster,
                                  1};
  check(cudaLaunchKernelEx(&config, kernel, maps, shape, epilogue), "matmul");
}

}  // namespace stepgraph::matmul
