// The host interface of the kernels around a linear layer. Matrices are as in common/matrix.h.
#pragma once

#include <vector>

#include "common/matrix.h"

namespace stepgraph {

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

}  // namespace stepgraph
