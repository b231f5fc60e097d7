// The host interface of the cross-entropy. Matrices are as in common/matrix.h.
#pragma once

#include "common/matrix.h"

namespace stepgraph {

// losses = each row's cross-entropy over its first `classes` logits. Unless `gain` is 0, the
// logits are overwritten with gain times the loss's gradient, and the padding with zeros.
void cross_entropy(Dtype dtype, Address logits, Address targets, Address losses, Matrix shape,
                   int classes, std::int64_t ignore_index, float smoothing, float gain,
                   Address stream);

}  // namespace stepgraph
