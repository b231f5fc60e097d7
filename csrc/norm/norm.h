// The host interface of the norms. Matrices are as in common/matrix.h.
#pragma once

#include "common/matrix.h"

namespace stepgraph {

constexpr int kWidestNorm = 6144;

// sum = residual + dropout(x + bias);  y = norm(sum) * weight + shift, written in one or two
// dtypes.
struct AddNorm {
  Address x, bias, mask, keep_scale;  // x and bias are `narrow`; the mask has a bit an element
  Address residual, sum;              // `carried`
  Address weight, shift, statistics;  // fp32; statistics holds each row's mean and 1/deviation
  Address y_wide, y_narrow;           // fp32 and `narrow`
  Address normal;                     // `narrow`: norm(sum). If present, the backward reads no sum
  Dtype narrow, carried;              // carried is fp32 or narrow
  bool rms;
};

// Work of neighbouring ops, which the forward can take over.
struct NormNeighbours {
  Address seed;  // if present, it writes the mask as draw_mask would, rather than read it
  unsigned threshold;
  // If there are statistics, `residual` is an earlier AddNorm's fp32 sum, and stands for its y.
  Address statistics, weight, shift;
};

void add_norm_forward(AddNorm op, NormNeighbours neighbours, Matrix shape, float eps,
                      Address stream);
// `gradients` holds, in the same fields, those of the outputs (read) and of the inputs (written).
// Those of bias, weight and shift are most_partial_rows() rows of partial sums.
void add_norm_backward(AddNorm op, AddNorm gradients, Matrix shape, Address stream);

}  // namespace stepgraph
