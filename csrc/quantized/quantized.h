// The host interface of the kernel that reads quantized weights.
#pragma once

#include <array>

#include "common/api.h"

namespace stepgraph {

// As `Quantization` in _ir/state/quantization.py lays them out.
struct QuantizedRows {
  Address at;
  int bits, rows, code_bytes, row_bytes;
  Dtype scales;
  std::array<float, 16> levels;  // of 4 bits
};

// `matrix` has an element for each code: [rows][code_bytes * 8 / bits].
void dequantize(QuantizedRows given, Dtype dtype, Address matrix, Address stream);

}  // namespace stepgraph
