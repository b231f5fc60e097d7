// The host interface of the batch norm. Matrices are as in common/matrix.h.
#pragma once

#include "common/matrix.h"

namespace stepgraph {

// A square max-pool over images whose pixels are a matrix's rows. A size of 0 means no pool.
struct Pool {
  int size, stride, padding;
  int height, width, pooled_height, pooled_width;
};

// y = pool(relu(batch_norm(x) + residual)), each but the norm optional; columns are channels.
struct BatchNorm {
  Address x, residual, y;    // `dtype`
  Address bias;              // fp32, as are the weight and the statistics
  Address saved;             // [3][channels]: the batch's mean, 1/deviation and weight/deviation
  Address alive;             // with ReLU, a bit for each element of y
  Address picked, position;  // with a pool: the x behind each y, and its place in the window
  Dtype dtype;
  Pool pool;
  bool silu;  // y = silu(batch_norm(x)), with none of the above
};

int batch_norm_scratch_rows();  // `scratch` holds this many rows of fp32 channels
// Writes `saved`, and the new running statistics.
void batch_norm_statistics(BatchNorm op, Matrix shape, Address weight, Address mean,
                           Address variance, Address new_mean, Address new_variance, float momentum,
                           float eps, Address scratch, Address stream);
void batch_norm_apply(BatchNorm op, Matrix shape, Address stream);
// y's gradient is dy + dy2. `gated` gets it after the ReLU, which is the residual's gradient; it
// may be absent if there is no dy2, residual or pool.
void batch_norm_backward(BatchNorm op, Matrix shape, Address dy, Address dy2, Address gated,
                         Address dx, Address dweight, Address dbias, Address scratch,
                         Address stream);

}  // namespace stepgraph
