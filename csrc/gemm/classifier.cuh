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
#pragma once

#include <algorithm>

#include "common/columns.cuh"
#include "gemm/matmul.h"
#include "sm90/matmul.cuh"

namespace stepgraph::classifier {

using namespace matmul;
using T = __nv_bfloat16;

using BackwardPlan = WidePlan;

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

inline __host__ __device__ int pitch_of(const Classifier& op) {
  return round_up(op.classes, kSide);
}

// The rows that dx's parts may take together. Many or wide rows fill the GPU in few parts.
inline int room_for_parts(const Classifier& op) {
  constexpr int kElements = 20 << 20;
  const int if_narrow = std::min(4 * op.rows, kElements / op.depth);
  return std::max({op.rows, 2 * std::clamp(op.rows, 2048, 8192), if_narrow});
}

constexpr int kBiasParts = 8;

inline __device__ int own_item() { return blockIdx.x * kRowsPerBlock + threadIdx.x / 32; }

inline Stored narrow(const Classifier& op, Address at, int rows) {
  return {at, rows, op.depth, op.depth};
}

inline Stored wide(const Classifier& op) {
  return {op.gradient, op.rows, pitch_of(op), pitch_of(op)};
}

}  // namespace stepgraph::classifier
