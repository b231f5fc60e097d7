// The host interface of the rotary embedding. Matrices are as in common/matrix.h.
#pragma once

#include "common/matrix.h"

namespace stepgraph {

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

}  // namespace stepgraph
