// The gradient of grouped weights: a^T b over each group's rows, both of which are gathered.
//
// Launch: a block on every SM. A tile takes as long as its group is large, so the blocks draw tiles
//   from a counter, those of the largest groups first.
//
// Reference: _within_groups in _ops/experts/groups.py.
#include "experts/ring.cuh"

namespace stepgraph {
namespace {

using namespace grouped;

template <typename P>
struct OuterShared {
  Ring<P> ring;
  int sizes[kMostGroups];
  short by_size[kMostGroups];
  int drawn[2 * P::kStages];  // a tile takes at least one stage, so none is overwritten too soon
};

struct Outer {
  Groups groups;
  GroupedRows a, b;
  Address sums;
  int* counter;
};

template <typename T, typename P>
__global__ void __launch_bounds__(kThreads, 1) outer_kernel(const __grid_constant__ Outer op) {
#if STEPGRAPH_HOPPER
  extern __shared__ Panel memory[];
  auto& shared = *reinterpret_cast<OuterShared<P>*>(memory);
  const Groups& groups = op.groups;
  if (threadIdx.x == 0) shared.ring.start();
  for (int group = threadIdx.x; group < groups.count; group += kThreads) {
    shared.sizes[group] = max(end_of(groups, group) - end_of(groups, group - 1), 0);
  }
  __syncthreads();
  for (int group = threadIdx.x; group < groups.count; group += kThreads) {
    int rank = 0;
    for (int other = 0; other < groups.count; ++other) {
      rank += shared.sizes[other] + (other < group) > shared.sizes[group];
    }
    shared.by_size[rank] = group;
  }

  constexpr int kRows = P::kBlockDown * kSide, kBand = 16;
  const int down = ceil_div(op.a.width, kRows), across = ceil_div(op.b.width, P::kColumns);
  const int tiles = groups.count * down * across;
  struct Tile {
    int group, row, column, steps;
  };
  const auto tile_at = [&](int index) {
    const int group = shared.by_size[index / (down * across)], own = index % (down * across);
    const int first = own / (kBand * across) * kBand, height = min(kBand, down - first);
    const int within = own - first * across;
    return Tile{group, (first + within % height) * kRows, within / height * P::kColumns,
                max(ceil_div(shared.sizes[group], kSide), 1)};
  };

  const auto feed = [&] {
    const bool leads = threadIdx.x % kGroupThreads == 0;
    unsigned position = 0;
    for (unsigned number = 0;; ++number) {
      int& drawn = shared.drawn[number % (2 * P::kStages)];
      if (leads) drawn = number ? gridDim.x + atomicAdd(op.counter, 1) : blockIdx.x;
      sync_group(kGroups);
      if (drawn >= tiles) break;
      const Tile tile = tile_at(drawn);
      const int first = end_of(groups, tile.group - 1) + lanes_row(),
                end = end_of(groups, tile.group);
      // Each stage's rows are looked up two stages ahead.
      int next = choice_of(groups, first, end), after = choice_of(groups, first + kSide, end);
#pragma unroll 2
      for (int row = first; row < first + tile.steps * kSide; row += kSide) {
        const int choice = next;
        next = after, after = choice_of(groups, row + 2 * kSide, end);
        shared.ring.fill(position, [&](auto& stage, Barrier& filled) {
          if (leads) filled.arrive();
          gather<P::kBlockDown>(stage.a, op.a, place_of(op.a, row, choice), tile.row);
          gather<P::kAcross>(stage.b, op.b, place_of(op.b, row, choice), tile.column);
        });
      }
    }
    shared.ring.fill(position, [&](auto&, Barrier& filled) {
      if (leads) filled.arrive();
    });
  };

  const auto multiply = [&](int group) {
    unsigned position = 0;
    for (unsigned number = 0;; ++number) {
      shared.ring.await(position);
      const int drawn = __shfl_sync(0xffffffffu, shared.drawn[number % (2 * P::kStages)], 0);
      if (drawn >= tiles) break;
      const Tile tile = tile_at(drawn);
      typename P::Tile d;
      for_panels(d, [](Accumulator& panel, int, int) { panel = {}; });
      shared.ring.template multiply<T, true, true>(d, position, tile.steps, group);
      const GroupedRows sums{op.sums + 2ull * tile.group * op.a.width * op.b.width, op.b.width};
      for_panels(d, [&](Accumulator& panel, int i, int j) {
        const int row = tile.row + (group * P::kDown + i) * kSide + lanes_row();
        scatter(shared.ring.results[group], rounded<T>(panel), sums, row < op.a.width ? row : -1,
                tile.column + j * kSide);
      });
    }
  };
  take_roles<88>(feed, multiply);
#endif
}

template <typename T, typename P>
void launch_outer(const Outer& op, Address stream) {
  launch_on_all<OuterShared<P>>(outer_kernel<T, P>, stream, op);
}

}  // namespace

void grouped_outer(Dtype dtype, Groups groups, GroupedRows a, GroupedRows b, Address sums,
                   Address counter, Address stream) {
  if (groups.count > kMostGroups) throw std::invalid_argument("grouped matmul: too many groups");
  const Outer op{groups, a, b, sums, as<int>(counter)};
  dispatch_half(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto tiles = [](int tall, int wide) { return ceil_div(tall, 128) * ceil_div(wide, 256); };
    if (tiles(a.width, b.width) <= tiles(b.width, a.width)) {
      launch_outer<T, WidePlan>(op, stream);
    } else {
      launch_outer<T, Plan<2, 2, false, 4>>(op, stream);
    }
  });
}

}  // namespace stepgraph
