// What the kernels of batch_norm.cu and batch_norm_pool.cu share.
#pragma once

#include <algorithm>

#include "batch_norm/batch_norm.h"
#include "common/columns.cuh"

namespace stepgraph::batch_norm {

// Kernels that hold more in registers are "heavy", and fewer of their blocks fit.
constexpr int kThreads = 256, kBlocksPerSm = 3, kHeavyBlocksPerSm = 2;

// A thread keeps to 8 channels, and takes every `stride`-th row.
struct Place {
  int column;
  std::int64_t first, stride;
  __device__ Place()
      : column((blockIdx.x * blockDim.x + threadIdx.x) * 8),
        first(static_cast<std::int64_t>(blockIdx.y) * blockDim.y + threadIdx.y),
        stride(static_cast<std::int64_t>(gridDim.y) * blockDim.y) {}
};

struct Launch {
  dim3 grid, block;
  explicit Launch(Matrix shape, bool heavy = false) {
    // With 96 or 144 channels, blocks of 64 would leave a quarter of the threads idle.
    const int octets = shape.width / 8;
    const int across = octets < 24 && octets % 6 == 0 ? 6 : std::min(octets, 8);
    block = dim3(across, kThreads / across);
    const int groups = ceil_div(shape.width / 8, across);
    const int wave =
        std::max(multiprocessors() * (heavy ? kHeavyBlocksPerSm : kBlocksPerSm) / groups, 1);
    grid = dim3(groups, static_cast<int>(std::min<std::int64_t>(
                            ceil_div<std::int64_t>(shape.rows, block.y * 2), wave)));
  }
};

struct Normalizer {
  Octet mean, scale, bias;
  __device__ Normalizer(const BatchNorm& op, int column, int width)
      : mean(load<8>(as<const float>(op.saved) + column)),
        scale(load<8>(as<const float>(op.saved) + 2 * width + column)),
        bias(load<8>(as<const float>(op.bias) + column)) {}
  __device__ __forceinline__ float operator()(float x, int k) const {
    return (x - mean.at[k]) * scale.at[k] + bias.at[k];
  }
};

// Applies the ReLU, if there is one, and stores y.
template <typename T>
__device__ __forceinline__ void store_result(const BatchNorm& op, std::int64_t index, Octet y) {
  if (op.alive) {
    unsigned alive = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k) y.at[k] <= 0 ? void(y.at[k] = 0) : void(alive |= 1 << k);
    as<std::uint8_t>(op.alive)[index / 8] = alive;
  }
  store(as<T>(op.y) + index, y);
}

struct InputGradient {
  Octet mean, of_g, of_x, constant;
  __device__ InputGradient(const BatchNorm& op, const float* terms, int column, int width)
      : mean(load<8>(as<const float>(op.saved) + column)),
        of_g(load<8>(terms + column)),
        of_x(load<8>(terms + width + column)),
        constant(load<8>(terms + 2 * width + column)) {}

  template <typename T>
  __device__ __forceinline__ Octet operator()(Octet g, const Pack<T, 8>& x, unsigned alive) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const float centered = static_cast<float>(x.at[k]) - mean.at[k];
      g.at[k] =
          (alive >> k & 1 ? g.at[k] * of_g.at[k] : 0) + centered * of_x.at[k] + constant.at[k];
    }
    return g;
  }
};

// The elementwise part of each direction, with a pool. `g` is y's gradient after the ReLU.
void normalize_and_pool(const BatchNorm& op, Matrix pooled, cudaStream_t on);
void unpool_gradient(const BatchNorm& op, Matrix shape, Address g, const float* terms, Address dx,
                     cudaStream_t on);

}  // namespace stepgraph::batch_norm
