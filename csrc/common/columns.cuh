// Column sums without atomics: each block leaves a row of partial sums, and column_sums.cu adds
// them.
#pragma once

#include "common/common.cuh"
#include "common/matrix.h"

namespace stepgraph {

using Octet = Pack<float, 8>;

// 8 elements of an optional operand; zeros if it is absent.
template <typename T>
__device__ __forceinline__ Pack<T, 8> load_if(Address base, std::int64_t index,
                                              bool inside = true) {
  Pack<T, 8> raw{};
  if (inside && base) raw = load_raw<8>(as<const T>(base) + index);
  return raw;
}

// Adds `own` over the threads that share threadIdx.x; those with y = 0 get the sum.
// `scratch` holds one Octet a thread. All threads must call it.
__device__ __forceinline__ Octet sum_over_y(Octet own, Octet* scratch) {
  __syncthreads();
  scratch[threadIdx.y * blockDim.x + threadIdx.x] = own;
  __syncthreads();
  if (threadIdx.y == 0) {
    for (int y = 1; y < blockDim.y; ++y) {
      const Octet other = scratch[y * blockDim.x + threadIdx.x];
#pragma unroll
      for (int k = 0; k < 8; ++k) own.at[k] += other.at[k];
    }
  }
  return own;
}

}  // namespace stepgraph
