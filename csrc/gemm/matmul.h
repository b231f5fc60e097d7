// The host interface of the kernels that are built on our own matmul, which needs sm_90a.
// Matrices are as in common/matrix.h.
#pragma once

#include <optional>

#include "common/matrix.h"

namespace stepgraph {

// x W^T, where x is [rows][depth] and W is [width][depth], or [depth][width] if `transposed`.
struct Linear {
  Dtype dtype;
  Address x, weight;
  bool transposed;
  int rows, width, depth;
};

// y = activation(x W^T + bias). `slopes`, if present, gets the activation's derivative, in an order
// that only linear_times_slopes knows; it is [rows][width], rounded up to multiples of 64.
// With `gate`, 0 or 1, y is the activation of that half of the columns times the other half. A half
// is then a multiple of 64 wide.
void linear_activation(Linear op, Activation kind, std::optional<int> gate, Address bias, Address y,
                       Address slopes, Address stream);

// y = x W^T * slopes; if `gated`, the product serves both halves of y. `partials`, if present, gets
// 4 * ceil(rows / 128) rows of partial sums of y's columns, in fp32.
void linear_times_slopes(Linear op, bool gated, Address slopes, Address y, Address partials,
                         Address stream);

// A classifier's last layer with its cross-entropy, in bf16. The weight is [classes][depth].
struct Classifier {
  Address x, weight;
  int rows, classes, depth;
  // What the forward leaves for the backward:
  Address ledger;    // 4 + 3 * rows words of 4 bytes
  Address gradient;  // [rows][classes rounded up to 64]; absent if no backward follows
};

// The bytes of scratch memory that each of the four calls needs.
struct ClassifierScratch {
  std::size_t forward, dx, dweight, dbias;
};
ClassifierScratch classifier_scratch(Classifier op);

void classifier_forward(Classifier op, Address bias, Address targets, std::int64_t ignore_index,
                        Address losses, Address scratch, Address stream);
// `cotangent` is fp32, that of each row's loss.
void classifier_dx(Classifier op, Address cotangent, Address dx, Address scratch, Address stream);
void classifier_dweight(Classifier op, Address cotangent, Address dweight, Address scratch,
                        Address stream);
void classifier_dbias(Classifier op, Address cotangent, Address dbias, Address scratch,
                      Address stream);

}  // namespace stepgraph
