// Each group's rows times its own weights. The rows are gathered, and the weights come by TMA.
//
// Launch: a block on every SM. All walk through `ends`, and take the tiles in turn.
#pragma once

#include "experts/ring.cuh"

namespace stepgraph::grouped {

struct Tile {
  int group, row, end, column, steps;
};

struct Product {
  CUtensorMap weights, high;
  GroupedLinear op;
  Runs runs;

  STEPGRAPH_INLINE int main_steps() const { return ceil_div(op.x.width, kSide); }

  // Within a group, tiles that run together lie in a band of rows and share their weights.
  template <typename P, typename Body>
  STEPGRAPH_INLINE void for_tiles(Body body) const {
    constexpr int kRows = P::kBlockDown * kSide, kBand = 16;
    const int across = ceil_div(op.width, P::kColumns);
    const int steps = main_steps() + ceil_div(op.low.width, kSide);
    int index = blockIdx.x, end = 0;
    for (int group = 0; group < op.groups.count; ++group) {
      const int start = end;
      end = max(end_of(op.groups, group), start);
      const int down = ceil_div(end - start, kRows);
      for (; index < down * across; index += gridDim.x) {
        const int first = index / (kBand * across) * kBand, height = min(kBand, down - first);
        const int within = index - first * across, row = start + (first + within % height) * kRows;
        body(Tile{group, row, end, within / height * P::kColumns, steps});
      }
      index -= down * across;
    }
  }
};

template <typename P, bool kTransposed>
STEPGRAPH_INLINE void feed_rows(Ring<P>& ring, const Product& product) {
  const GroupedLinear& op = product.op;
  unsigned position = 0;
  product.for_tiles<P>([&](Tile tile) {
    int places[P::kBlockDown];
    const auto run = [&](const GroupedRows& matrix, const CUtensorMap& map, int steps) {
#pragma unroll
      for (int i = 0; i < P::kBlockDown; ++i) {
        const int row = tile.row + i * kSide + lanes_row();
        places[i] = row < tile.end ? row : -1;
        if (matrix.share) places[i] = place_of(matrix, row, choice_of(op.groups, row, tile.end));
      }
#pragma unroll 1
      for (int k = 0; k < steps * kSide; k += kSide) {
        ring.fill(position, [&](auto& stage, Barrier& filled) {
          if (threadIdx.x % kGroupThreads == 0) {
            filled.arrive_expecting(sizeof(stage.b));
#pragma unroll
            for (int j = 0; j < P::kAcross; ++j) {
              const int column = product.runs.column_of<P>(tile.column, j * kSide);
              const int4 at{kTransposed ? column : k, kTransposed ? k : column, tile.group, 0};
              start_load(stage.b[j], map, at, filled);
            }
          }
#pragma unroll
          for (int i = 0; i < P::kBlockDown; ++i) gather<1>(&stage.a[i], matrix, places[i], k);
        });
      }
    };
    const int main_steps = product.main_steps();
    run(op.x, product.weights, main_steps);
    if (tile.steps > main_steps) run(op.low, product.high, tile.steps - main_steps);
  });
}

// An epilogue has `start(tile)`, which may fetch something, and `finish(sums, tile, fetched,
// buffer)`. The tile starts at the first row of its own group of warps.
template <typename T, typename P, bool kTransposed, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    rows_kernel(const __grid_constant__ Product product,
                const __grid_constant__ Epilogue epilogue) {
#if STEPGRAPH_HOPPER
  extern __shared__ Panel memory[];
  auto& ring = *reinterpret_cast<Ring<P>*>(memory);
  if (threadIdx.x == 0) ring.start();
  const GroupedLinear& op = product.op;
  const auto multiply = [&](int group) {
    unsigned position = 0, tiles = 0;
    product.for_tiles<P>([&](Tile tile) {
      const unsigned number = tiles++;
      if (P::kTurns && number % kGroups != group) {
        position += tile.steps;
        return;
      }
      if (!P::kTurns) tile.row += group * P::kDown * kSide;
      const auto fetched = epilogue.start(op.groups, tile);
      typename P::Tile d;
      if (op.bias) {
        const T* bias = as<const T>(op.bias) + std::int64_t{tile.group} * op.width;
        start_from_bias<P>(d, bias, tile.column, op.width, product.runs);
      } else {
        for_panels(d, [](Accumulator& panel, int, int) { panel = {}; });
      }
      // Without this wait, a stage's phase could be mistaken for one two rounds later.
      if (P::kTurns && number > 0) ring.turn[group].wait((number - 1) / kGroups);
      ring.template multiply<T, false, kTransposed>(d, position, tile.steps, group);
      epilogue.finish(d, tile, fetched, ring.results[group]);
    });
  };
  take_roles<40>([&] { feed_rows<P, kTransposed>(ring, product); }, multiply);
#endif
}

inline CUtensorMap weights_map(const GroupedLinear& op, Address at, int depth) {
  if (!at) return {};
  const cuuint64_t inner = op.transposed ? op.width : depth,
                   outer = op.transposed ? depth : op.width;
  const cuuint64_t groups = op.groups.count, sizes[] = {inner, outer, groups, 1};
  const cuuint64_t strides[] = {2 * inner, 2 * inner * outer, 2 * inner * outer * groups};
  const cuuint32_t box[] = {kSide, kSide, 1, 1};
  return encode_map(at, 4, sizes, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

template <typename T, typename P, typename Epilogue>
void launch_rows(const GroupedLinear& op, Epilogue epilogue, Address stream, Runs runs = {}) {
  if (op.groups.rows == 0) return;
  const Product product{weights_map(op, op.weights, op.x.width),
                        weights_map(op, op.high, op.low.width), op, runs};
  const auto kernel =
      op.transposed ? rows_kernel<T, P, true, Epilogue> : rows_kernel<T, P, false, Epilogue>;
  launch_on_all<Ring<P>>(kernel, stream, product, epilogue);
}

}  // namespace stepgraph::grouped
