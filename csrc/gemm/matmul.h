// The host interface of the kernels that are built on our own matmul, which needs sm_90a.
// Matrices are as in common/matrix.h.
#pragma once

#include "common/matrix.h"

namespace stepgraph {

// x W^T, where x is [rows][depth] and W is [width][depth], or [depth][width] if `transposed`.
// With a `rank`, an adapter's low high^T is added: low is [rows][rank], and high lies as W does.
struct Linear {
  Dtype dtype;
  Address x, weight;
  bool transposed;
  int rows, width, depth;
  Address low, high;
  int rank;
};

// Of the hidden activations, if there is a mask. That has a bit for each, in rows of whole 64s.
struct Dropout {
  Address mask, keep_scale;
};

// y = the product + bias.
void linear(Linear op, Address bias, Address y, Address stream);

// y = activation(the product + bias). `slopes`, if present, gets the activation's derivative, in an
// order that only linear_times_slopes knows; it is [rows][width], rounded up to multiples of 64.
void linear_activation(Linear op, Activation kind, Dropout dropout, Address bias, Address y,
                       Address slopes, Address stream);

// y = the product * slopes. `partials`, if present, gets 4 * ceil(rows / 128) rows of partial sums
// of y's columns, in fp32.
void linear_times_slopes(Linear op, Address slopes, Address y, Address partials, Address stream);

// z = the product + bias has two halves, each a multiple of 64 wide. `hidden` is the activation of
// half number `gate` times the other. `z`, if present, is kept like `slopes` above.
void linear_gate(Linear op, Activation kind, int gate, Dropout dropout, Address bias,
                 Address hidden, Address z, Address stream);

// The product is the gradient of `hidden`; dz gets that of z. `hidden`, if present, is computed
// again. `partials`, if present, gets 4 * ceil(rows / 64) rows of partial sums of dz's columns.
void linear_gate_backward(Linear op, Activation kind, int gate, Address keep_scale, Address z,
                          Address dz, Address hidden, Address partials, Address stream);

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
// It `adds` to dweight for a further chunk of rows.
void classifier_dweight(Classifier op, Address cotangent, Address dweight, bool adds,
                        Address scratch, Address stream);
void classifier_dbias(Classifier op, Address cotangent, Address dbias, Address scratch,
                      Address stream);

}  // namespace stepgraph
