// What the host interfaces of the layer kernels share. All matrices are row-major and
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

enum class Activation { gelu, gelu_tanh, quick_gelu, relu, silu, squared_relu };

}  // namespace stepgraph
