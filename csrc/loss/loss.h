// The host interface of the cross-entropy. Matrices are as in common/matrix.h.
#pragma once

#include "common/matrix.h"

namespace stepgraph {

// Each row's cross-entropy over its first `classes` logits, which are capped first unless `softcap`
// is 0. All that has a number for each row is fp32.
struct CrossEntropy {
  Address logits, targets, losses;
  Address normalizers;  // each row's logsumexp; if absent, ignored rows are not read
  // Of the losses, and if there are normalizers, of those and of their squares. With them, the
  // logits are overwritten with their gradient, and the padding with zeros.
  Address of_losses, of_normalizers, of_squares;
  int classes;
  std::int64_t ignore_index;
  float smoothing, softcap;
};

void cross_entropy(Dtype dtype, CrossEntropy op, Matrix shape, Address stream);

}  // namespace stepgraph
