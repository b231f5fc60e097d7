// What the kernels of a mixture share. All are launched early: see launch.cuh.
#pragma once

#include <climits>

#include "common/launch.cuh"
#include "moe/moe.h"

namespace stepgraph {

using Index = std::int64_t;

constexpr unsigned kWholeWarp = 0xffffffffu;

inline void check_shape(Routing shape, Index width) {
  const bool is_valid = shape.tokens > 0 && shape.k > 0 && shape.k <= shape.experts &&
                        shape.capacity > 0 && shape.tokens <= INT_MAX / shape.k &&
                        shape.capacity <= INT_MAX / shape.experts && width <= INT_MAX / 2;
  if (!is_valid)
    throw std::invalid_argument("moe: the tokens, experts, k, capacity or width do not fit");
}

}  // namespace stepgraph
