// What the attention kernels share. In each, a group of four warps owns a tile of 64 positions of
// one head, and the tiles of the other side stream past it through a ring in shared memory. The
// groups of a block share the ring; those of a multiprocessor hide each other's waits.
#pragma once

#include <algorithm>
#include <cmath>

#include "attention/attention.h"
#include "attention/attention_dropout.cuh"

namespace stepgraph::attention {

using namespace hopper;

constexpr int kTile = kAttentionTile;

// Groups in a block, blocks on a multiprocessor, and stages in the ring.
template <int groups, int blocks, int stages>
struct Plan {
  static constexpr int kGroups = groups, kBlocks = blocks, kStages = stages;
  static constexpr int kThreads = groups * kGroupThreads;
};

// An Attention, with what follows from it.
struct Problem : Attention {
  explicit Problem(const Attention& op);

  int query_tiles, key_tiles;
  int sharing;         // heads for each head of keys
  int sections;        // the heads run in so many lots, each of which fits the L2 cache
  float log2_scale;    // scores times this are exponents of 2
  float keep_scale;    // 1 / (1 - p)
  unsigned threshold;  // see attention_dropout.cuh
};

// For the copy engine, which then takes the coordinates (column, position, head, batch).
CUtensorMap tensor_map(const Attention& op, const Heads& tensor, int heads, int positions);

// A block's work. Within a section, all heads take their turn 0 before any takes its turn 1.
struct Place {
  int index;  // of the head, among those of all batches
  int batch, head, turn, turns;

  STEPGRAPH_INLINE explicit Place(unsigned heads)
      : index(blockIdx.z * gridDim.x + blockIdx.x),
        batch(index / heads),
        head(index - batch * heads),
        turn(blockIdx.y),
        turns(gridDim.y) {}
};

// Stage `step % kStages` holds what step `step` needs. Threads also read and write a stage
// themselves, so each arrives at its barriers, rather than one for the warp.
template <typename Plan>
class Ring {
 public:
  static STEPGRAPH_INLINE int stage(unsigned step) { return step % Plan::kStages; }

  // All threads call this.
  STEPGRAPH_INLINE void start() {
    if (threadIdx.x == 0) {
      own_tiles.start(1);
      for (Barrier& barrier : filled_) barrier.start(1 + 32);  // the loads, and the warp that fills
      for (Barrier& barrier : freed_) barrier.start(Plan::kThreads);
      publish();
    }
    __syncthreads();
  }

  // One warp calls `prime`, and then `refill` in every step. `fill(step, barrier)` starts loads.
  template <typename Fill>
  STEPGRAPH_INLINE void prime(int steps, Fill fill) {
#pragma unroll 1
    for (int step = 0; step < min(steps, Plan::kStages); ++step) load(step, fill);
  }

  template <typename Fill>
  STEPGRAPH_INLINE void refill(int step, int steps, Fill fill) {
    const unsigned last = step - 1;
    if (step == 0 || step - 1 + Plan::kStages >= steps) return;
    freed_[stage(last)].wait(last / Plan::kStages);
    load(last + Plan::kStages, fill);
  }

  STEPGRAPH_INLINE void acquire(unsigned step) { filled_[stage(step)].wait(step / Plan::kStages); }

  STEPGRAPH_INLINE void release(unsigned step) { freed_[stage(step)].arrive(); }

  // For a group that stops at `step` while others go on.
  STEPGRAPH_INLINE void leave(int step, int steps) {
#pragma unroll 1
    for (; step + Plan::kStages < steps; ++step) acquire(step), release(step);
  }

  Barrier own_tiles;

 private:
  template <typename Fill>
  STEPGRAPH_INLINE void load(unsigned step, Fill fill) {
    fill(step, filled_[stage(step)]);
    filled_[stage(step)].arrive();
  }

  Barrier filled_[Plan::kStages], freed_[Plan::kStages];
};

template <typename Shared>
STEPGRAPH_INLINE Shared& shared_memory() {
  extern __shared__ Panel panels[];
  return *reinterpret_cast<Shared*>(panels);
}

template <int kPanels>
STEPGRAPH_INLINE void load_tile(Panel (&tile)[kPanels], const CUtensorMap& map, int index, int head,
                                int batch, Barrier& landed) {
#pragma unroll
  for (int i = 0; i < kPanels; ++i)
    start_load(tile[i], map, {64 * i, index * kTile, head, batch}, landed);
}

// Rounds `x` into `tile`, which no product may still be reading, and starts to store that.
template <typename T, int kPanels>
STEPGRAPH_INLINE void store_tile(const Accumulator (&x)[kPanels], Panel (&tile)[kPanels],
                                 const CUtensorMap& map, int index, const Place& place, int group) {
#pragma unroll
  for (int i = 0; i < kPanels; ++i) write(tile[i], rounded<T>(x[i]));
  publish();
  sync_group(group);
  if (threadIdx.x % kGroupThreads != 0) return;
#pragma unroll
  for (int i = 0; i < kPanels; ++i)
    start_store(tile[i], map, {64 * i, index * kTile, place.head, place.batch});
}

template <int kPanels>
STEPGRAPH_INLINE void scale_rows(Accumulator (&x)[kPanels], float upper, float lower) {
#pragma unroll
  for (Accumulator& panel : x) {
#pragma unroll
    for (int i = 0; i < 32; ++i) panel.at[i] *= panel.half_of(i) ? lower : upper;
  }
}

// Four neighbouring threads share a row.
STEPGRAPH_INLINE float row_sum(float x) {
  x += __shfl_xor_sync(0xffffffffu, x, 1);
  return x + __shfl_xor_sync(0xffffffffu, x, 2);
}

STEPGRAPH_INLINE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffffu, x, 2));
}

STEPGRAPH_INLINE float power_of_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Sets the scores that are masked, in the future or past the last key to -inf. The rows are
// queries, or keys if kTransposed.
template <bool kTransposed>
STEPGRAPH_INLINE void forbid(Accumulator& scores, const Problem& p, int batch, int head,
                             int query_tile, int key_tile) {
  const bool diagonal = p.causal && query_tile == key_tile;
  const int keys = p.keys - key_tile * kTile;
  if (!(diagonal || keys < kTile || p.mask)) return;
  std::uint64_t allowed[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row() + 8 * half;
    std::uint64_t word = ~0ull;
    if (p.mask) {
      const std::int64_t matrix =
          (p.mask_batches > 1 ? batch : 0) * p.mask_heads + (p.mask_heads > 1 ? head : 0);
      const auto tile = (matrix * p.query_tiles + min(query_tile, p.query_tiles - 1)) * p.key_tiles;
      word = as<const std::uint64_t>(p.mask)[((tile + key_tile) * 2 + kTransposed) * kTile + row];
    } else if (keys < kTile) {
      word = kTransposed ? (row < keys ? word : 0) : ~(word << keys);
    }
    if (diagonal) word &= kTransposed ? ~0ull << row : ~0ull >> (63 - row);
    allowed[half] = word >> own_column();
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int column = scores.column_of(i);
    const unsigned bits = allowed[scores.half_of(i)] >> column / 32 * 32;
    if (!(bits & 1u << column % 32)) scores.at[i] = -INFINITY;
  }
}

// The ring of a kernel whose groups own queries: keys, values and the keys' tags.
template <int kPanels, bool kDropout, typename Plan>
struct KeyStream {
  Panel k[Plan::kStages][kPanels], v[Plan::kStages][kPanels];
  KeyTags tags[Plan::kStages];
  Ring<Plan> ring;

  STEPGRAPH_INLINE auto filler(const Problem& p, const CUtensorMap& keys, const CUtensorMap& values,
                               const Place& place, const Tags& source) {
    return [&, head = unsigned(place.head) / p.sharing](int step, Barrier& landed) {
      const int stage = ring.stage(step);
      if (kDropout) tags[stage].fill(source, step * kTile);
      if (!elected()) return;
      landed.arrive_expecting(2 * sizeof(k[0]));
      load_tile(k[stage], keys, step, head, place.batch, landed);
      load_tile(v[stage], values, step, head, place.batch, landed);
    };
  }
};

// How many tiles of keys a tile of queries sees.
STEPGRAPH_INLINE int visible_tiles(const Problem& p, int query_tile) {
  return p.causal ? min(query_tile + 1, p.key_tiles) : p.key_tiles;
}

// A thread's part in a kernel whose groups own queries. The last tiles, which see most, go first.
template <typename Plan>
struct QueryWork {
  int group, first, tile, row;  // `first` is the block's first tile
  int steps, own_steps;         // of the block, and of this group
  bool loads;                   // whether this warp fills the ring

  STEPGRAPH_INLINE QueryWork(const Problem& p, const Place& place, int warp)
      : group(Plan::kGroups > 1 ? warp / 4 : 0),
        first((place.turns - 1 - place.turn) * Plan::kGroups),
        tile(first + group),
        row(tile * kTile + own_row()),
        steps(visible_tiles(p, first + Plan::kGroups - 1)),
        own_steps(visible_tiles(p, tile)),
        loads(warp == Plan::kThreads / 32 - 1) {}
};

// Calls body(T, panels, dropout), the last two as integral constants.
template <typename Body>
void dispatch_attention(const Attention& op, Body body) {
  const auto choose = [](bool yes, auto a, auto b, auto next) { yes ? next(a) : next(b); };
  using One = std::integral_constant<int, 1>;
  using Two = std::integral_constant<int, 2>;
  choose(op.dtype == Dtype::f16, __half{}, __nv_bfloat16{}, [&](auto type) {
    choose(op.width <= 64, One{}, Two{}, [&](auto panels) {
      choose(op.seed, std::true_type{}, std::false_type{},
             [&](auto dropout) { body(type, panels, dropout); });
    });
  });
}

// One block for every Plan::kGroups tiles of every head.
template <typename Plan, typename Shared, typename Arguments>
void launch(void (*kernel)(Arguments), const Arguments& arguments, int heads, int tiles,
            Address stream) {
  const int all = arguments.p.batches * heads, sections = std::min(arguments.p.sections, all);
  const dim3 blocks(ceil_div(all, sections), ceil_div(tiles, Plan::kGroups), sections);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "attention's shared memory");
  kernel<<<blocks, Plan::kThreads, sizeof(Shared), as_stream(stream)>>>(arguments);
  check_launch("attention");
}

}  // namespace stepgraph::attention
