// The host interface of the kernels that fused forward ops use. All matrices are row-major and
// contiguous, 16-byte aligned, with a width that is a multiple of 8. An address of 0 means absent.
#pragma once

#include <vector>

#include "common/api.h"

namespace stepgraph {

struct Matrix {
  std::int64_t rows;
  int width;
};

// Kernels that also sum columns leave that many rows of fp32 partial sums at most, in `partials`.
int most_partial_rows();

// target = the sums of the columns of `partials`, which is fp32 [rows][width], for any width > 0.
struct ColumnSums {
  Address partials, target;
  int rows, width;
  Dtype dtype;
};

void finish_column_sums(const std::vector<ColumnSums>& all, Address stream);

// A bit for each element, set if dropout keeps it. Of every 2^15, `threshold` are dropped.
void draw_mask(Address seed, unsigned threshold, Address mask, std::int64_t octets, Address stream);

constexpr int kWidestNorm = 6144;

// sum = residual + dropout(x + bias);  y = norm(sum) * weight + shift, written in one or two
// dtypes.
struct AddNorm {
  Address x, bias, mask, keep_scale;  // x and bias are `narrow`; the mask has a bit an element
  Address residual, sum;              // `carried`
  Address weight, shift, statistics;  // fp32; statistics holds each row's mean and 1/deviation
  Address y_wide, y_narrow;           // fp32 and `narrow`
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

enum class Activation { gelu, gelu_tanh, relu, silu };

// The rows of partial sums that bias_activation_backward and join_columns leave of their result.
int partial_rows_of_columns(int width);

void bias_activation_forward(Activation kind, Dtype dtype, Address x, Address bias, Address y,
                             Matrix shape, Address stream);
void bias_activation_backward(Activation kind, Dtype dtype, Address x, Address bias, Address dy,
                              Address dx, Address partials, Matrix shape, Address stream);

constexpr int kMostParts = 4;

// joined = the parts side by side.
void join_columns(Dtype dtype, const std::vector<Address>& parts, const std::vector<int>& widths,
                  Address joined, Address partials, std::int64_t rows, Address stream);

// The first `rotated` heads of each row are turned, and the others copied.
struct Rotary {
  Address x, y;      // [rows][heads][width], where the width is a multiple of 16
  Address cos, sin;  // fp32 [angles][width]; row r takes those of r % angles
  Dtype dtype;
  std::int64_t rows, angles;
  int heads, rotated, width;
};

// With `backward`, x is the gradient of the result, and y gets that of the input. y may be x.
void rotary(Rotary op, bool backward, Address stream);

// losses = each row's cross-entropy over its first `classes` logits. Unless `gain` is 0, the
// logits are overwritten with gain times the loss's gradient, and the padding with zeros.
void cross_entropy(Dtype dtype, Address logits, Address targets, Address losses, Matrix shape,
                   int classes, std::int64_t ignore_index, float smoothing, float gain,
                   Address stream);

// A square max-pool over images whose pixels are a matrix's rows. A size of 0 means no pool.
struct Pool {
  int size, stride, padding;
  int height, width, pooled_height, pooled_width;
};

// y = pool(relu(batch_norm(x) + residual)), each but the norm optional; columns are channels.
struct BatchNorm {
  Address x, residual, y;    // `dtype`
  Address weight, bias;      // fp32, as are the statistics
  Address saved;             // [2][channels]: the batch's mean and 1/deviation
  Address alive;             // with ReLU, a bit for each element of y
  Address picked, position;  // with a pool: the x behind each y, and its place in the window
  Dtype dtype;
  Pool pool;
};

int batch_norm_scratch_rows();  // `scratch` holds this many rows of fp32 channels
void batch_norm_forward(BatchNorm op, Matrix shape, Address mean, Address variance,
                        Address new_mean, Address new_variance, float momentum, float eps,
                        Address scratch, Address stream);
// y's gradient is dy + dy2. `gated` gets it after the ReLU, which is the residual's gradient; it
// may be absent if there is no dy2, residual or pool.
void batch_norm_backward(BatchNorm op, Matrix shape, Address dy, Address dy2, Address gated,
                         Address dx, Address dweight, Address dbias, Address scratch,
                         Address stream);

}  // namespace stepgraph
