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

#include <algorithm>

#include "sm90/hopper.cuh"

#if !STEPGRAPH_HOPPER
#pragma nv_diag_suppress declared_but_not_referenced  // the kernel is empty
#endif

namespace stepgraph::matmul {

using namespace hopper;

constexpr int kSide = 64;  // of a panel
constexpr int kCluster = 2, kGroups = 2, kGroupWarps = 4, kWarpRows = kSide / kGroupWarps;

// A group multiplies kDown x kAcross panels. Groups that take turns have tiles of their own, and
// one's epilogue hides behind the other's products. Otherwise they share B, which loads less.
template <int kDown_, int kAcross_, bool kTurns_, int kStages_, int kBuffers_ = 2>
struct Plan {
  static constexpr int kDown = kDown_, kAcross = kAcross_, kStages = kStages_, kBuffers = kBuffers_;
  static constexpr bool kTurns = kTurns_;
  static constexpr int kBlockDown = kTurns ? kDown : kGroups * kDown;
  static constexpr int kClusterRows = kCluster * kBlockDown * kSide, kColumns = kAcross * kSide;
  using Tile = Accumulator[kDown][kAcross];
};

using TurnsPlan = Plan<2, 2, true, 6>;
using WidePlan = Plan<1, 4, false, 4>;  // for long sums, beside which an epilogue hardly counts

// A row-major matrix in device memory. The pitch is a multiple of 8 elements.
struct Stored {
  Address at;
  int rows, width, pitch;
};

// D = A B^T + tail_a tail_b^T, where the tail may be absent. An epilogue may also write to
// `second`.
struct Matrices {
  Stored a, b, d, tail_a, tail_b, second;
};

// A size that the host knows, or one that an earlier kernel left on the device.
struct Size {
  int most;
  const int* actual = nullptr;
  __device__ int get() const { return actual ? *actual : most; }
};

// B's columns as two runs, which start here. A tile then takes half of its own from each.
struct Runs {
  int first = 0, second = 0;

  // The column of B that lies `offset` into the tile that starts at `column`.
  template <typename P>
  STEPGRAPH_INLINE int column_of(int column, int offset) const {
    constexpr int kHalf = P::kColumns / 2;
    if (P::kAcross % 2 || first == second) return column + offset;
    return column / 2 + offset % kHalf + (offset < kHalf ? first : second);
  }
};

struct Shape {
  Size rows;
  int columns;
  Size depth;
  Size splits{1};  // parts of the depth, each with its own result
  Runs runs;
  int tail_depth = 0;
  int band = 0;  // see Schedule; `launch` sets it
};

// Where a group's tile starts.
struct Place {
  int row, column, split;
};

// Neighbours in time share a tile of the larger operand, and go through a band of the smaller one
// that stays in the L2 cache. So the larger leaves memory once for each band.
template <typename P>
class Schedule {
 public:
  __device__ explicit Schedule(const Shape& shape)
      : down_(ceil_div(shape.rows.get(), P::kClusterRows)),
        across_(ceil_div(shape.columns, P::kColumns)),
        main_steps_(ceil_div(shape.depth.get(), kSide)),
        steps_(main_steps_ + ceil_div(shape.tail_depth, kSide)),
        splits_(shape.splits.get()),
        band_(shape.band),
        down_first_(shape.rows.most < shape.columns),
        runs_(shape.runs) {}

  // Those after them belong to the tail.
  STEPGRAPH_INLINE int main_steps() const { return main_steps_; }

  STEPGRAPH_INLINE int column_of(Place place, int offset) const {
    return runs_.template column_of<P>(place.column, offset);
  }

  // Calls body(place, first step, steps) for each tile of this block.
  template <typename Body>
  STEPGRAPH_INLINE void for_each(Body body) const {
    const int tiles = down_ * across_;
    const int smaller = down_first_ ? down_ : across_, larger = down_first_ ? across_ : down_;
    for (int i = blockIdx.x / kCluster; i < tiles * splits_; i += gridDim.x / kCluster) {
      const int split = i / tiles, tile = i % tiles;
      const int start = tile / (band_ * larger) * band_, breadth = min(band_, smaller - start);
      const int within = tile - start * larger;
      const int fast = start + within % breadth, slow = within / breadth;
      const int down = down_first_ ? fast : slow, across = down_first_ ? slow : fast;
      const int row = (down * kCluster + blockIdx.x % kCluster) * P::kBlockDown * kSide;
      const int first = split * steps_ / splits_;
      body(Place{row, across * P::kColumns, split}, first, (split + 1) * steps_ / splits_ - first);
    }
  }

 private:
  int down_, across_, main_steps_, steps_, splits_, band_;
  bool down_first_;
  Runs runs_;
};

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

#define STEPGRAPH_4(x, i) "+f"(x.at[i]), "+f"(x.at[i + 1]), "+f"(x.at[i + 2]), "+f"(x.at[i + 3])
#define STEPGRAPH_32(x)                                                                            \
  STEPGRAPH_4(x, 0), STEPGRAPH_4(x, 4), STEPGRAPH_4(x, 8), STEPGRAPH_4(x, 12), STEPGRAPH_4(x, 16), \
      STEPGRAPH_4(x, 20), STEPGRAPH_4(x, 24), STEPGRAPH_4(x, 28)
#define STEPGRAPH_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define STEPGRAPH_60                                                                 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" STEPGRAPH_TEN(1) STEPGRAPH_TEN(2) STEPGRAPH_TEN(3) \
      STEPGRAPH_TEN(4) STEPGRAPH_TEN(5)
#define STEPGRAPH_90 STEPGRAPH_60 STEPGRAPH_TEN(6) STEPGRAPH_TEN(7) STEPGRAPH_TEN(8)
#define STEPGRAPH_120 STEPGRAPH_90 STEPGRAPH_TEN(9) STEPGRAPH_TEN(10) STEPGRAPH_TEN(11)
#define STEPGRAPH_WGMMA_AS(types, n, operands, ...)                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" types operands \
               : __VA_ARGS__                                                   \
               : "l"(a), "l"(b), "n"(int{kTransposedA}), "n"(int{kTransposedB}))
#define STEPGRAPH_WGMMA(...)                        \
  if constexpr (std::is_same_v<T, __half>) {        \
    STEPGRAPH_WGMMA_AS(".f16.f16 ", __VA_ARGS__);   \
  } else {                                          \
    STEPGRAPH_WGMMA_AS(".bf16.bf16 ", __VA_ARGS__); \
  }

// d += a b^T over a depth of 16, for a whole row of panels in one instruction.
template <typename T, bool kTransposedA, bool kTransposedB, int kAcross>
STEPGRAPH_INLINE void multiply_row(Accumulator (&d)[kAcross], std::uint64_t a, std::uint64_t b) {
  if constexpr (kAcross == 2) {
    STEPGRAPH_WGMMA(128, "{" STEPGRAPH_60 ",%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %67;",
                    STEPGRAPH_32(d[0]), STEPGRAPH_32(d[1]))
  } else if constexpr (kAcross == 3) {
    STEPGRAPH_WGMMA(192, "{" STEPGRAPH_90 ",%90,%91,%92,%93,%94,%95}, %96, %97, 1, 1, 1, %98, %99;",
                    STEPGRAPH_32(d[0]), STEPGRAPH_32(d[1]), STEPGRAPH_32(d[2]))
  } else {
    static_assert(kAcross == 4);
    STEPGRAPH_WGMMA(256,
                    "{" STEPGRAPH_120
                    ",%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %131;",
                    STEPGRAPH_32(d[0]), STEPGRAPH_32(d[1]), STEPGRAPH_32(d[2]), STEPGRAPH_32(d[3]))
  }
}

#undef STEPGRAPH_4
#undef STEPGRAPH_32
#undef STEPGRAPH_TEN
#undef STEPGRAPH_60
#undef STEPGRAPH_90
#undef STEPGRAPH_120
#undef STEPGRAPH_WGMMA_AS
#undef STEPGRAPH_WGMMA

// Names the `part`-th 16 of the depth in a run of panels. A transposed panel's rows are the depth.
// The layout is `descriptor`'s, with the distance to the next panel.
template <bool kTransposed>
STEPGRAPH_INLINE std::uint64_t part_of(const Panel& first, int part) {
  constexpr std::uint64_t kLayout = 1ull << 62 | 64ull << 32 | sizeof(Panel) / 16 << 16;
  const unsigned start = shared_address(&first) & 0x3ffff;  // without the block's rank
  return kLayout + start / 16 + part * (kTransposed ? 128 : 2);
}

template <typename P, bool kTransposedA, bool kTransposedB>
STEPGRAPH_INLINE void feed(Shared<P>& shared, const Maps& maps, const Schedule<P>& schedule) {
  const int half = blockIdx.x % kCluster;
  unsigned position = 0;
  schedule.for_each([&](Place place, int first, int steps) {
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

template <typename T, typename P, bool kTransposedA, bool kTransposedB, typename Epilogue>
STEPGRAPH_INLINE void multiply(Shared<P>& shared, const Maps& maps, const Schedule<P>& schedule,
                               const Epilogue& epilogue, int group) {
  const int lane = threadIdx.x % 32, first_panel = P::kTurns ? 0 : group * P::kDown;
  Writer<P::kBuffers> writer(shared.results[group], maps);
  unsigned position = 0, tiles = 0;
  auto release = [&](unsigned used) {
    if (lane < kCluster) arrive_in_block(shared.emptied[used % P::kStages], lane);
  };
  schedule.for_each([&](Place place, int, int steps) {
    const unsigned tile = tiles++;
    if (P::kTurns && tile % kGroups != group) {
      position += steps;
      return;
    }
    place.row += first_panel * kSide;
    typename P::Tile d;
    const auto fetched = epilogue.start(d, place);
    // Without this wait, a stage's phase could be mistaken for one two rounds later.
    if (P::kTurns && tile > 0) shared.turn[group].wait((tile - 1) / kGroups);
    pin(d);
    int step = 0;
#pragma unroll 1
    do {
      const auto& stage = shared.stages[position % P::kStages];
      shared.filled[position % P::kStages].wait(position / P::kStages);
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
    if (P::kTurns && lane == 0) shared.turn[1 - group].arrive();
    await_products(d);
    release(position - 1);
    epilogue.finish(d, place, fetched, writer);
  });
  writer.close();
}

// An epilogue has `start(tile, place)`, which gives the sums their first values and may fetch
// something, and `finish(tile, place, fetched, writer)`.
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
    multiply<T, P, kTransposedA, kTransposedB>(shared, maps, schedule, epilogue, group);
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

inline int clusters() { return multiprocessors() / kCluster; }

// The tiles in a band: what the L2 cache holds, or with longer sums as many as make the clusters
// that run together a square.
template <typename P>
int band_of(const Shape& shape) {
  constexpr std::int64_t kCachedBytes = 16 << 20, kSquare = 2048;
  const int extent = shape.rows.most < shape.columns ? P::kClusterRows : P::kColumns;
  const int tiles = ceil_div(std::min(shape.rows.most, shape.columns), extent);
  const auto most = std::max(kCachedBytes / (2 * shape.depth.most), kSquare) / extent;
  return ceil_div<std::int64_t>(tiles, ceil_div<std::int64_t>(tiles, most));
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

// Calls body(panel, i, j) for the panel that is i down and j across.
template <int kDown, int kAcross, typename Body>
STEPGRAPH_INLINE void for_panels(Accumulator (&tile)[kDown][kAcross], Body body) {
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) body(tile[i][j], i, j);
  }
}

template <typename T>
STEPGRAPH_INLINE float2 unpacked(unsigned pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

// `width` is even. An absent bias is zero.
template <typename P, typename T>
STEPGRAPH_INLINE void start_from_bias(typename P::Tile& tile, const T* bias, int first_column,
                                      int width, Runs runs = {}) {
#pragma unroll
  for (int eighth = 0; eighth < 8 * P::kAcross; ++eighth) {
    const int column = runs.column_of<P>(first_column, eighth * 8) + own_column();
    const float2 pair = unpacked<T>(
        bias && column < width ? __ldg(reinterpret_cast<const unsigned*>(bias + column)) : 0);
#pragma unroll
    for (int i = 0; i < P::kDown; ++i) {
      float* at = tile[i][eighth / 8].at + eighth % 8 * 4;
      at[0] = at[2] = pair.x, at[1] = at[3] = pair.y;
    }
  }
}

struct Nothing {};

}  // namespace stepgraph::matmul
