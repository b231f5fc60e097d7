// The losses of the classifier of classifier.cuh.
#include <climits>

#include "common/activations.cuh"
#include "gemm/classifier.cuh"

namespace stepgraph {
namespace {

using namespace classifier;

using ForwardPlan = Plan<2, 3, true, 5, 1>;

constexpr float kHeadroom = 40;  // leaves cotangent / mass far above the smallest bf16
// Hands out aligned pieces of scratch memory. Starting from 0, it measures them.
struct Arena {
  Address next;
  template <typename Element>
  Element* take(std::int64_t rows, std::int64_t width = 1) {
    const Address start = next;
    next += ceil_div<Address>(rows * width * sizeof(Element), 256) * 256;
    return as<Element>(start);
  }
};

struct ForwardScratch {
  int tiles;    // across the classes
  T *x, *bias;  // the bias goes on with -inf to the end of the last tile
  int* target;
  float *chosen, *shift, *others;  // z[t]; `others` is [tiles][rows]

  ForwardScratch(const Classifier& op, Arena& arena)
      : tiles(ceil_div(op.classes, ForwardPlan::kColumns)),
        x(arena.take<T>(op.rows, op.depth)),
        bias(arena.take<T>(tiles, ForwardPlan::kColumns)),
        target(arena.take<int>(op.rows)),
        chosen(arena.take<float>(op.rows)),
        shift(arena.take<float>(op.rows)),
        others(arena.take<float>(tiles, op.rows)) {}
};

// dx has few tiles and long sums. This many parts of each sum fill the GPU best.
__device__ int best_splits(const Classifier& op, int rows, int room, int clusters) {
  constexpr int kStepsPerResult = 8, kMostSplits = 32;
  const int tiles =
      ceil_div(rows, BackwardPlan::kClusterRows) * ceil_div(op.depth, BackwardPlan::kColumns);
  const int steps = ceil_div(op.classes, kSide), splits = threadIdx.x % kMostSplits + 1;
  const float cost = static_cast<float>(ceil_div(tiles * splits, clusters)) *
                     (ceil_div(steps, splits) + kStepsPerResult);
  const bool possible = splits <= steps && splits <= room / rows;
  float least = possible ? cost : INFINITY;
#pragma unroll
  for (int step = 16; step > 0; step /= 2) {
    least = fminf(least, __shfl_xor_sync(0xffffffffu, least, step));
  }
  return __ffs(__ballot_sync(0xffffffffu, possible && cost == least));
}

// One block. A warp takes a run of rows, counts them, and then numbers them.
__global__ void __launch_bounds__(1024)
    number_rows_kernel(Classifier op, Ledger ledger, const std::int64_t* targets,
                       std::int64_t ignore_index, int room, int clusters) {
  __shared__ int of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, run = ceil_div(op.rows, 1024) * 32;
  auto counts = [&](int row) { return row < op.rows && targets[row] != ignore_index; };
  int own = 0;
#pragma unroll 8
  for (int i = lane; i < run; i += 32) own += counts(warp * run + i);
  own = warp_sum(own);
  if (lane == 0) of_warp[warp] = own;
  __syncthreads();
  int next = warp_sum(lane < warp ? of_warp[lane] : 0);
  for (int i = lane; i < run; i += 32) {
    const int row = warp * run + i;
    const bool counted = counts(row);
    const unsigned votes = __ballot_sync(0xffffffffu, counted);
    const int slot = next + __popc(votes & ((1u << lane) - 1));
    if (row < op.rows) ledger.slot_of_row[row] = counted ? slot : -1;
    if (counted) ledger.row_of_slot[slot] = row;
    next += __popc(votes);
  }
  if (warp != 31) return;
  const int rows = max(next, 1), splits = best_splits(op, rows, room, clusters);
  if (lane == 0) *ledger.counts = {next, rows, 0, splits};
}

// Packs x, and finds z[t]. An empty slot gets zeros and an infinite shift, so its e is 0.
__global__ void pack_rows_kernel(Classifier op, Ledger ledger, ForwardScratch scratch,
                                 const T* bias, const std::int64_t* targets) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < scratch.tiles * ForwardPlan::kColumns;
       i += gridDim.x * blockDim.x) {
    scratch.bias[i] = i >= op.classes ? T(-INFINITY) : bias ? bias[i] : T(0.f);
  }
  const std::int64_t slot = own_item();
  if (slot >= op.rows) return;
  const bool filled = slot < ledger.counts->counted;
  const std::int64_t row = filled ? ledger.row_of_slot[slot] : 0;
  const std::int64_t target = filled ? targets[row] : -1;
  const bool valid = target >= 0 && target < op.classes;
  float chosen = 0;
  for (int i = threadIdx.x % 32 * 8; i < op.depth; i += 32 * 8) {
    const Octet x = convert<float>(load_if<T>(op.x, row * op.depth + i, filled));
    const Octet weight = convert<float>(load_if<T>(op.weight, target * op.depth + i, valid));
    store(scratch.x + slot * op.depth + i, x);
#pragma unroll
    for (int k = 0; k < 8; ++k) chosen += x.at[k] * weight.at[k];
  }
  chosen = warp_sum(chosen) + (valid && bias ? static_cast<float>(bias[target]) : 0);
  if (threadIdx.x % 32 != 0) return;
  scratch.target[slot] = valid ? static_cast<int>(target) : -1;
  scratch.chosen[slot] = scratch.shift[slot] = valid ? chosen : filled ? NAN : INFINITY;
}

// A maximum does not depend on the order, so reruns match.
__device__ void raise_to(float* target, float value) {
  if (signbit(value)) {
    atomicMin(reinterpret_cast<unsigned*>(target), __float_as_uint(value));
  } else {
    atomicMax(reinterpret_cast<int*>(target), __float_as_int(value));
  }
}

struct Exponentiate {
  static constexpr int kDown = ForwardPlan::kDown;
  ForwardScratch scratch;
  const float* shift;
  Counts* counts;
  int rows;
  bool writes;

  struct Fetched {
    float shift[kDown][2];
    int target[kDown][2];
  };

  static STEPGRAPH_INLINE int slot_at(Place place, int i, int half) {
    return place.row + i * kSide + own_row() + half * 8;
  }

  STEPGRAPH_INLINE Fetched start(ForwardPlan::Tile& tile, Place place) const {
    Fetched fetched;
#pragma unroll
    for (int r = 0; r < 2 * kDown; ++r) {
      const int slot = slot_at(place, r / 2, r % 2);
      fetched.shift[r / 2][r % 2] = slot < rows ? shift[slot] : INFINITY;
      fetched.target[r / 2][r % 2] = slot < rows ? scratch.target[slot] : -1;
    }
    start_from_bias<ForwardPlan>(tile, scratch.bias, place.column, INT_MAX);
    return fetched;
  }

  template <typename Writer>
  STEPGRAPH_INLINE void finish(ForwardPlan::Tile& tile, Place place, const Fetched& fetched,
                               Writer& writer) const {
    float others[kDown][2] = {}, top[kDown][2];
    for_panels(tile, [&](Accumulator& panel, int i, int j) {
      const int column = place.column + j * kSide;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (j == 0) top[i][half] = -INFINITY;
        const unsigned offset = fetched.target[i][half] - column - own_column();
        if (!__any_sync(0xffffffffu, offset < kSide)) continue;
#pragma unroll
        for (int k = 0; k < 32; ++k) {
          if (panel.half_of(k) == half && panel.column_of(k) == offset) panel.at[k] = -INFINITY;
        }
      }
#pragma unroll
      for (int k = 0; k < 32; ++k) {
        const int half = panel.half_of(k);
        top[i][half] = fmaxf(top[i][half], panel.at[k]);
        others[i][half] += panel.at[k] = fast_exp(panel.at[k] - fetched.shift[i][half]);
      }
      if (writes) writer.put(rounded<T>(panel), place.row + i * kSide, column);
    });
    float* partials = scratch.others + std::int64_t{place.column / ForwardPlan::kColumns} * rows;
#pragma unroll
    for (int r = 0; r < 2 * kDown; ++r) {
      const int i = r / 2, half = r % 2, slot = slot_at(place, i, half);
      float sum = others[i][half];
      sum += __shfl_xor_sync(0xffffffffu, sum, 1);
      sum += __shfl_xor_sync(0xffffffffu, sum, 2);
      if (slot < rows && own_column() == 0) partials[slot] = sum;
      if (top[i][half] - fetched.shift[i][half] > kHeadroom) {
        raise_to(scratch.shift + slot, top[i][half]);
        atomicMax(&counts->rows_again, slot + 1);
      }
    }
  }
};

// A block of 32 x 32 threads takes 32 rows.
__global__ void losses_kernel(Classifier op, Ledger ledger, ForwardScratch scratch, float* losses) {
  __shared__ float parts[32][33];
  int row = blockIdx.x * 32 + threadIdx.x;
  std::int64_t slot = row < op.rows ? ledger.slot_of_row[row] : -1;
  float others = 0;
  if (slot >= 0) {
#pragma unroll 4
    for (std::int64_t tile = threadIdx.y; tile < scratch.tiles; tile += 32) {
      others += scratch.others[tile * op.rows + slot];
    }
  }
  parts[threadIdx.y][threadIdx.x] = others;
  __syncthreads();
  others = warp_sum(parts[threadIdx.x][threadIdx.y]);
  row = blockIdx.x * 32 + threadIdx.y;
  if (threadIdx.x != 0 || row >= op.rows) return;
  slot = ledger.slot_of_row[row];
  if (slot < 0) {
    losses[row] = 0;
    return;
  }
  const float raised = scratch.shift[slot] - scratch.chosen[slot];
  const float mass = ledger.mass[slot] = others + expf(-raised);
  losses[row] = raised == 0 ? log1pf(others) : logf(mass) + raised;
  const int target = scratch.target[slot];
  if (op.gradient && target >= 0) as<T>(op.gradient)[slot * pitch_of(op) + target] = T(-others);
}

}  // namespace

ClassifierScratch classifier_scratch(Classifier op) {
  Arena forward{0};
  ForwardScratch{op, forward};
  const std::size_t depth = op.depth;
  return {forward.next, sizeof(float) * room_for_parts(op) * depth, sizeof(T) * op.rows * depth,
          sizeof(float) * kBiasParts * op.classes};
}

void classifier_forward(Classifier op, Address bias, Address targets, std::int64_t ignore_index,
                        Address losses, Address room, Address stream) {
  if (op.rows == 0) return;
  Arena arena{room};
  const ForwardScratch scratch(op, arena);
  const Ledger ledger(op);
  const auto on = as_stream(stream);
  number_rows_kernel<<<1, 1024, 0, on>>>(op, ledger, as<const std::int64_t>(targets), ignore_index,
                                         room_for_parts(op), clusters());
  pack_rows_kernel<<<ceil_div(op.rows, kRowsPerBlock), 32 * kRowsPerBlock, 0, on>>>(
      op, ledger, scratch, as<const T>(bias), as<const std::int64_t>(targets));
  auto exponentiate = [&](const int* rows, const float* shift) {
    launch<T, ForwardPlan, false, false>(
        {narrow(op, reinterpret_cast<Address>(scratch.x), op.rows),
         narrow(op, op.weight, op.classes), wide(op)},
        {{op.rows, rows}, op.classes, {op.depth}},
        Exponentiate{scratch, shift, ledger.counts, op.rows, op.gradient != 0}, stream);
  };
  exponentiate(&ledger.counts->rows, scratch.chosen);
  exponentiate(&ledger.counts->rows_again, scratch.shift);
  losses_kernel<<<ceil_div(op.rows, 32), dim3(32, 32), 0, on>>>(op, ledger, scratch,
                                                                as<float>(losses));
  check_launch("classifier_forward");
}

}  // namespace stepgraph
