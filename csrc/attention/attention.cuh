// What the attention kernels share. In each, a group of four warps owns a tile of 64 positions of
// one head, and the tiles of the other side stream past it through a ring in shared memory. The
// groups of a block share the ring; those of a multiprocessor hide each other's waits.
#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>

#include "attention/attention.h"
#include "attention/attention_dropout.cuh"
#include "attention/attention_mask.cuh"
#include "common/launch.cuh"

namespace stepgraph::attention {

using namespace hopper;

// Groups in a block, blocks on a multiprocessor, and stages in the ring.
template <int groups, int blocks, int stages>
struct Plan {
  static constexpr int kGroups = groups, kBlocks = blocks, kStages = stages;
  static constexpr int kThreads = groups * kGroupThreads;
};

template <int kIndex, typename... Choices>
using Pick = std::tuple_element_t<kIndex, std::tuple<Choices...>>;

// What a kernel is compiled for. One with changed scores decides on all else as it runs, dropout
// included, and has more registers.
template <int panels, bool changed, bool dropout>
struct Form {
  static constexpr int kPanels = panels;
  static constexpr bool kChanged = changed;
  // Only narrow heads leave room in the ring for a bias. Their blocks have one group.
  static constexpr bool kStagesBias = changed && panels == 1;
  static constexpr int kRow = panels == 4 ? 4 : 2 * (panels - 1) + changed;

  // A head is 64 wide, 64 and changed, 128, 128 and changed, or 256.
  using Narrow = Plan<1, dropout ? 4 : 5, 2>;
  using Forward = Pick<kRow, Narrow, Plan<1, 3, 2>, Plan<2, 2, 2>, Plan<2, 2, 2>, Plan<2, 1, 2>>;
  using Queries =
      Pick<kRow, Plan<2, 2, 3>, Plan<1, 3, 2>, Plan<3, 1, 3>, Plan<2, 1, 3>, Plan<1, 1, 2>>;
  using Keys =
      Pick<kRow, Plan<1, 3, 3>, Plan<1, 2, 3>, Plan<1, 2, 2>, Plan<1, 2, 2>, Plan<2, 1, 2>>;

  static STEPGRAPH_INLINE bool drops(const Attention& op) { return changed ? op.seed : dropout; }
};

// An Attention, with what follows from it.
struct Problem : Attention {
  explicit Problem(const Attention& op);

  TileMap map;
  int query_tiles, key_tiles;
  int sharing;         // heads for each head of keys
  int sections;        // the heads run in so many lots, each of which fits the L2 cache
  float log2_scale;    // scores times this are exponents of 2
  float keep_scale;    // 1 / (1 - p)
  unsigned threshold;  // see attention_dropout.cuh
};

// For the copy engine, which then takes the coordinates (column, position, head, batch).
CUtensorMap tensor_map(const Attention& op, const Heads& tensor, int heads, int positions,
                       int width);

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

  // For a group that has nothing to do in this step.
  template <typename Fill>
  STEPGRAPH_INLINE void pass(int step, int steps, bool loads, Fill fill) {
    if (loads) refill(step, steps, fill);
    acquire(step), release(step);
  }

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

// How many tiles of keys a tile of queries sees, where there is no map.
STEPGRAPH_INLINE int visible_tiles(const Problem& p, int query_tile) {
  return p.map.causal ? min(query_tile + 1, p.key_tiles) : p.key_tiles;
}

// The code of such a tile. The ranges of a mask without a map allow everything.
STEPGRAPH_INLINE unsigned code_without_map(const Problem& p, int query_tile, int key_tile) {
  const bool edge = (p.map.causal && query_tile == key_tile) || (key_tile + 1) * kTile > p.keys;
  return edge ? kComputed : kWhole;
}

// Tells the compiler that the whole warp has loaded the same.
STEPGRAPH_INLINE int agreed(int x) { return __shfl_sync(0xffffffffu, x, 0); }

// A thread's part in a kernel whose groups own queries. The tiles that see most go first.
template <typename Plan>
struct QueryWork {
  int group, first, tile, row;  // `first` is the block's first tile
  int steps, own_steps;         // of the block, and until this group can leave
  bool loads;                   // whether this warp fills the ring
  const Visit* visits;

  STEPGRAPH_INLINE QueryWork(const Problem& p, const Place& place, Kernel kernel) {
    const int warp = own_warp();
    group = Plan::kGroups > 1 ? warp / 4 : 0;
    loads = warp == Plan::kThreads / 32 - 1;
    if (p.map.codes) {
      const int matrix = p.map.matrix_of(place.batch, place.head);
      const Turn turn = p.map.turns_of(matrix, kernel)[place.turn];
      const int block = agreed(turn.block);
      first = block * Plan::kGroups, own_steps = steps = agreed(turn.visits);
      visits = p.map.visits_of(matrix, kernel, block);
    } else {
      first = (place.turns - 1 - place.turn) * Plan::kGroups;
      steps = visible_tiles(p, first + Plan::kGroups - 1);
      own_steps = visible_tiles(p, first + group);
      visits = nullptr;
    }
    tile = first + group, row = tile * kTile + own_row();
  }

  STEPGRAPH_INLINE int key_tile(const Problem& p, int step) const {
    return p.map.codes ? agreed(visits[step].tile) : step;
  }

  // With this group's code alone.
  STEPGRAPH_INLINE Visit visit(const Problem& p, int step) const {
    if (step >= own_steps) return {0, kWhole};
    if (!p.map.codes) return {step, code_without_map(p, tile, step)};
    const Visit all = visits[step];
    return {all.tile, unsigned(agreed(all.codes)) >> 8 * group & 0xff};
  }
};

// A tile of a bias in half precision, in a stage of the ring if the form has room for it.
template <typename Form>
struct StagedBias {
  uint4 pieces[Form::kStagesBias ? 4 * kGroupThreads : 1];

  // How many bytes `load` announces.
  static STEPGRAPH_INLINE int bytes(const BiasTiles& bias) {
    return Form::kStagesBias && bias.at && !bias.wide ? sizeof(pieces) : 0;
  }

  STEPGRAPH_INLINE void load(const BiasTiles& bias, std::int64_t tile, Barrier& landed) {
    if (bytes(bias)) start_load(*this, as<const StagedBias>(bias.at) + tile, landed);
  }
};

STEPGRAPH_INLINE std::int64_t tile_of(const BiasTiles& bias, int batch, int head, int query_tile,
                                      int key_tile) {
  return batch % bias.batches * bias.batch + head * bias.head + query_tile * bias.query +
         key_tile * bias.key;
}

// The ring of such a kernel: keys, values and the keys' tags.
template <typename Form, typename Plan>
struct KeyStream {
  Panel k[Plan::kStages][Form::kPanels], v[Plan::kStages][Form::kPanels];
  StagedBias<Form> bias[Plan::kStages];
  KeyTags tags[Plan::kStages];
  Ring<Plan> ring;

  STEPGRAPH_INLINE auto filler(const Problem& p, const CUtensorMap& keys, const CUtensorMap& values,
                               const Place& place, const QueryWork<Plan>& work,
                               const Tags& source) {
    return [&, head = unsigned(place.head) / p.sharing](int step, Barrier& landed) {
      const int stage = ring.stage(step), tile = work.key_tile(p, step);
      if (Form::drops(p)) tags[stage].fill(source, tile * kTile);
      if (!elected()) return;
      const BiasTiles& given = p.changes.bias;
      landed.arrive_expecting(2 * sizeof(k[0]) + bias[stage].bytes(given));
      bias[stage].load(given, tile_of(given, place.batch, place.head, work.tile, tile), landed);
      load_tile(k[stage], keys, tile, head, place.batch, landed);
      load_tile(v[stage], values, tile, head, place.batch, landed);
    };
  }
};

// Calls body(Form).
template <typename Body>
void dispatch_form(int width, bool changed, bool dropout, Body body) {
  const auto with = [&](auto panels) {
    if (changed) return body(Form<panels(), true, false>{});
    if (!dropout) return body(Form<panels(), false, false>{});
    if constexpr (panels() < 4) return body(Form<panels(), false, true>{});
    throw std::invalid_argument("attention: dropout in wide heads needs `changes`");
  };
  if (width <= 64) return with(std::integral_constant<int, 1>{});
  if (width <= 128) return with(std::integral_constant<int, 2>{});
  with(std::integral_constant<int, 4>{});
}

// Calls body(T, Form).
template <typename Body>
void dispatch_attention(const Attention& op, Body body) {
  dispatch_form(std::max(op.width, op.value_width), op.changes.any, op.seed, [&](auto form) {
    op.dtype == Dtype::f16 ? body(__half{}, form) : body(__nv_bfloat16{}, form);
  });
}

// They start early, as in common/launch.cuh.
template <typename Shared, typename Arguments>
void launch_blocks(void (*kernel)(Arguments), dim3 blocks, int threads, const Arguments& arguments,
                   Address stream) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "attention's shared memory");
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      blocks, dim3(threads), sizeof(Shared), as_stream(stream), &early, 1};
  check(cudaLaunchKernelEx(&config, kernel, arguments), "attention");
}

// `turns` blocks for every head.
template <typename Plan, typename Shared, typename Arguments>
void launch(void (*kernel)(Arguments), const Arguments& arguments, int heads, int turns,
            Address stream) {
  // Each section starts with its longest blocks, so the last must be long enough to hide them.
  const int all = arguments.p.batches * heads;
  const auto most = std::int64_t{all} * turns / (2 * multiprocessors() * Plan::kBlocks);
  const int sections = std::clamp<std::int64_t>(most, 1, std::min(arguments.p.sections, all));
  const dim3 blocks(ceil_div(all, sections), turns, sections);
  launch_blocks<Shared>(kernel, blocks, Plan::kThreads, arguments, stream);
}

}  // namespace stepgraph::attention
