// A classifier's last layer and its cross-entropy, in bf16. Logits are never written, nothing
// passes over the wide matrix but the three matmuls, and ignored rows cost nothing.
//
// Formula, for a row with logits z and target t, and any shift
//   e = exp(z - shift)      others = the sum of e without e[t]      mass = others + e[t]
//   loss = log(mass) + shift - z[t]
//   gradient = g / mass     where g is e, but g[t] = -others
// The first matmul's epilogue writes e. The backward divides the narrow side by the mass.
//
// The shift is z[t], which is known beforehand. Then mass >= 1, so what underflows is negligible.
// If some logit exceeds z[t] by kHeadroom, the matmul runs again, with that row's largest logit as
// its shift. Otherwise the second launch finds no rows. This needs bf16's range: fp16 will not do.
//
// Rows that count are packed to the front, and the matmuls read their number from device memory.
// A target out of range gives NaN, so the update is skipped.
//
// Reference: linear_cross_entropy in _ops/cross_entropy.
#include <algorithm>
#include <climits>

#include "common/activations.cuh"
#include "common/columns.cuh"
#include "gemm/matmul.h"
#include "sm90/matmul.cuh"

namespace stepgraph {
namespace {

using namespace matmul;
using T = __nv_bfloat16;

using ForwardPlan = Plan<2, 3, true, 5, 1>;
using BackwardPlan = WidePlan;

constexpr float kHeadroom = 40;   // leaves cotangent / mass far above the smallest bf16
constexpr int kRowsPerBlock = 8;  // of the kernels that give a warp to a row

__host__ __device__ constexpr int round_up(int x, int unit) { return ceil_div(x, unit) * unit; }

struct Counts {
  int counted;
  int rows;        // the same, but at least 1, so that dweight is written
  int rows_again;  // 0 unless a shift was too low
  int splits;      // of dx's sum over the classes
};

// A slot is a row's position after packing.
struct Ledger {
  Counts* counts;
  int *slot_of_row, *row_of_slot;  // an ignored row has the slot -1
  float* mass;                     // by slot

  explicit Ledger(const Classifier& op)
      : counts(as<Counts>(op.ledger)),
        slot_of_row(reinterpret_cast<int*>(counts + 1)),
        row_of_slot(slot_of_row + op.rows),
        mass(reinterpret_cast<float*>(row_of_slot + op.rows)) {}

  // What turns a row's g into the gradient of its logits.
  __device__ float factor(const float* cotangent, std::int64_t slot) const {
    return cotangent[row_of_slot[slot]] / mass[slot];
  }
};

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

__host__ __device__ int pitch_of(const Classifier& op) { return round_up(op.classes, kSide); }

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

// The rows that dx's parts may take together. Many rows fill the GPU without being split.
int room_for_parts(const Classifier& op) {
  return std::max(op.rows, 2 * std::clamp(op.rows, 2048, 8192));
}

constexpr int kBiasParts = 8;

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

__device__ int own_item() { return blockIdx.x * kRowsPerBlock + threadIdx.x / 32; }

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

// Packs x again, times the factor. The matmul reads whole panels, so the last is filled with zeros.
__global__ void scale_rows_kernel(Classifier op, Ledger ledger, const float* cotangent, T* scaled) {
  const std::int64_t slot = own_item();
  if (slot >= min(op.rows, round_up(ledger.counts->rows, kSide))) return;
  const bool filled = slot < ledger.counts->counted;
  const std::int64_t row = filled ? ledger.row_of_slot[slot] : 0;
  const float factor = filled ? ledger.factor(cotangent, slot) : 0;
  for (int i = threadIdx.x % 32 * 8; i < op.depth; i += 32 * 8) {
    Octet x = convert<float>(load_if<T>(op.x, row * op.depth + i, filled));
#pragma unroll
    for (float& value : x.at) value *= factor;
    store(scaled + slot * op.depth + i, x);
  }
}

struct FromZero {
  template <typename Tile>
  STEPGRAPH_INLINE Nothing start(Tile& tile, Place) const {
    for_panels(tile, [](Accumulator& panel, int, int) { panel = {}; });
    return {};
  }
};

struct WriteRounded : FromZero {
  bool adds;

  template <typename Tile, typename Writer>
  STEPGRAPH_INLINE void finish(Tile& tile, Place place, Nothing, Writer& writer) const {
    for_panels(tile, [&](Accumulator& panel, int i, int j) {
      const Operand values = rounded<T>(panel);
      const int row = place.row + i * kSide, column = place.column + j * kSide;
      adds ? writer.add(values, row, column) : writer.put(values, row, column);
    });
  }
};

struct WriteParts : FromZero {
  float* parts;  // [splits][counted][width]
  const Counts* counts;
  int width;

  template <typename Writer>
  STEPGRAPH_INLINE void finish(BackwardPlan::Tile& tile, Place place, Nothing, Writer&) const {
    const std::int64_t counted = counts->counted;
    for_panels(tile, [&](Accumulator& panel, int i, int j) {
#pragma unroll
      for (int k = 0; k < 32; k += 2) {
        const int slot = place.row + i * kSide + own_row() + panel.half_of(k) * 8;
        const int column = place.column + j * kSide + own_column() + panel.column_of(k);
        if (slot >= counted || column >= width) continue;
        *reinterpret_cast<float2*>(parts + (place.split * counted + slot) * width + column) = {
            panel.at[k], panel.at[k + 1]};
      }
    });
  }
};

__global__ void unpack_rows_kernel(Classifier op, Ledger ledger, const float* cotangent,
                                   const float* parts, T* dx) {
  const std::int64_t row = own_item();
  if (row >= op.rows) return;
  const Counts counts = *ledger.counts;
  const int slot = ledger.slot_of_row[row], splits = slot < 0 ? 0 : counts.splits;
  const float factor = slot < 0 ? 0 : ledger.factor(cotangent, slot);
  for (int i = threadIdx.x % 32 * 8; i < op.depth; i += 32 * 8) {
    Octet sum{};
#pragma unroll 4
    for (std::int64_t split = 0; split < splits; ++split) {
      const Octet part = load<8>(parts + (split * counts.counted + slot) * op.depth + i);
#pragma unroll
      for (int k = 0; k < 8; ++k) sum.at[k] += factor * part.at[k];
    }
    store(dx + row * op.depth + i, sum);
  }
}

// A block of 32 x 8 threads takes 256 classes of every kBiasParts-th group of rows.
__global__ void bias_parts_kernel(Classifier op, Ledger ledger, const float* cotangent,
                                  float* parts) {
  __shared__ Octet of_thread[32 * 8];
  const int column = (blockIdx.x * 32 + threadIdx.x) * 8;
  const int counted = column < op.classes ? ledger.counts->counted : 0;
  Octet sum{};
#pragma unroll 4
  for (std::int64_t slot = blockIdx.y * 8 + threadIdx.y; slot < counted; slot += kBiasParts * 8) {
    const Octet g = load<8>(as<const T>(op.gradient) + slot * pitch_of(op) + column);
    const float factor = ledger.factor(cotangent, slot);
#pragma unroll
    for (int k = 0; k < 8; ++k) sum.at[k] += factor * g.at[k];
  }
  sum = sum_over_y(sum, of_thread);
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    if (threadIdx.y != 0 || column + k >= op.classes) break;
    parts[std::int64_t{blockIdx.y} * op.classes + column + k] = sum.at[k];
  }
}

Stored narrow(const Classifier& op, Address at, int rows) { return {at, rows, op.depth, op.depth}; }

Stored wide(const Classifier& op) { return {op.gradient, op.rows, pitch_of(op), pitch_of(op)}; }

Size counted_rows(const Classifier& op) { return {op.rows, &Ledger(op).counts->rows}; }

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

void classifier_dx(Classifier op, Address cotangent, Address dx, Address scratch, Address stream) {
  if (op.rows == 0) return;
  const Ledger ledger(op);
  launch<T, BackwardPlan, false, true>(
      {wide(op), narrow(op, op.weight, op.classes)},
      {counted_rows(op), op.depth, {op.classes}, {1, &ledger.counts->splits}},
      WriteParts{{}, as<float>(scratch), ledger.counts, op.depth}, stream);
  unpack_rows_kernel<<<ceil_div(op.rows, kRowsPerBlock), 32 * kRowsPerBlock, 0,
                       as_stream(stream)>>>(op, ledger, as<const float>(cotangent),
                                            as<const float>(scratch), as<T>(dx));
  check_launch("classifier_dx");
}

void classifier_dweight(Classifier op, Address cotangent, Address dweight, bool adds,
                        Address scratch, Address stream) {
  const auto on = as_stream(stream);
  if (op.rows == 0) {
    if (adds) return;
    return check(cudaMemsetAsync(as<T>(dweight), 0, sizeof(T) * op.classes * op.depth, on),
                 "dweight");
  }
  scale_rows_kernel<<<ceil_div(op.rows, kRowsPerBlock), 32 * kRowsPerBlock, 0, on>>>(
      op, Ledger(op), as<const float>(cotangent), as<T>(scratch));
  check_launch("classifier_dweight");
  const Matrices matrices{wide(op), narrow(op, scratch, op.rows), narrow(op, dweight, op.classes)};
  const Shape shape{{op.classes}, op.depth, counted_rows(op)};
  launch<T, BackwardPlan, true, true>(matrices, shape, WriteRounded{{}, adds}, stream);
}

void classifier_dbias(Classifier op, Address cotangent, Address dbias, Address scratch,
                      Address stream) {
  const int parts = op.rows ? kBiasParts : 0;
  if (parts) {
    bias_parts_kernel<<<dim3(ceil_div(op.classes, 256), parts), dim3(32, 8), 0,
                        as_stream(stream)>>>(op, Ledger(op), as<const float>(cotangent),
                                             as<float>(scratch));
  }
  finish_column_sums({{scratch, dbias, parts, op.classes, Dtype::bf16}}, stream);
}

}  // namespace stepgraph
