// Cross-entropy and its gradient in one kernel. Neither fp32 logits nor probabilities are ever
// written: the gradient replaces the logits where they lie.
//
//   loss = logsumexp(x) - (1 - s) * x[target] - s * mean(x)          s is the label smoothing
//   gradient = softmax(x) - (1 - s) * onehot(target) - s / classes
//
// Bytes per element (half precision): 4. A block reads its row twice, the second time from L2.
// An ignored row is only written. A target out of range gives NaN, so the update is skipped.
//
// Reference: linear_cross_entropy in _ops/cross_entropy.py.
#include <algorithm>
#include <cfloat>

#include "common/columns.cuh"
#include "loss/loss.h"

namespace stepgraph {
namespace {

__device__ __forceinline__ float block_max(float value) {
  __shared__ float of_warp[32];
  auto warp_max = [](float v) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) v = fmaxf(v, __shfl_xor_sync(0xffffffffu, v, step));
    return v;
  };
  const int lane = threadIdx.x % 32;
  value = warp_max(value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_max(lane < blockDim.x / 32 ? of_warp[lane] : -FLT_MAX);
}

template <typename T>
__global__ void __launch_bounds__(1024)
    cross_entropy_kernel(T* logits, const std::int64_t* targets, float* losses, int width,
                         int classes, std::int64_t ignore_index, float smoothing, float gain) {
  auto exponential = [](float v) { return sizeof(T) == 4 ? expf(v) : __expf(v); };
  T* row = logits + static_cast<std::int64_t>(blockIdx.x) * width;
  const std::int64_t given = targets[blockIdx.x];
  const int first = threadIdx.x * 8, stride = blockDim.x * 8;
  if (given == ignore_index) {
    if (threadIdx.x == 0) losses[blockIdx.x] = 0;
    for (int i = first; gain != 0 && i < width; i += stride) store(row + i, Octet{});
    return;
  }
  const bool valid = given >= 0 && given < classes;
  const int target = valid ? static_cast<int>(given) : 0;
  const float chosen = static_cast<float>(row[target]);

  float top = -FLT_MAX, mass = 0, total = 0;
  auto include = [&](Octet x, int count) {
    float highest = top;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      if (k < count)
        total += x.at[k];
      else
        x.at[k] = -INFINITY;
      highest = fmaxf(highest, x.at[k]);
    }
    mass *= exponential(top - highest);
    top = highest;
#pragma unroll
    for (int k = 0; k < 8; ++k) mass += exponential(x.at[k] - top);
  };
  int i = first;
  for (; i + stride + 8 <= classes; i += 2 * stride) {
    const auto a = load_raw<8>(row + i), b = load_raw<8>(row + i + stride);
    include(convert<float>(a), 8), include(convert<float>(b), 8);
  }
  for (; i < classes; i += stride) include(load<8>(row + i), classes - i);
  const float row_top = block_max(top);
  const float log_mass = valid ? logf(block_sum(mass * exponential(top - row_top))) : NAN;
  const float mean = smoothing > 0 ? block_sum(total) / classes : 0;
  if (threadIdx.x == 0)
    losses[blockIdx.x] =
        log_mass + (1 - smoothing) * (row_top - chosen) + smoothing * (row_top - mean);
  if (gain == 0) return;

  const float scale = gain * expf(-log_mass), floor = gain * smoothing / classes;
#pragma unroll 2
  for (i = first; i < width; i += stride) {
    Octet x = load<8>(row + i);
#pragma unroll
    for (int k = 0; k < 8; ++k) x.at[k] = scale * exponential(x.at[k] - row_top) - floor;
    if (i + 8 > classes || (i <= target && target < i + 8)) {
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (i + k == target) x.at[k] -= gain * (1 - smoothing);
        if (i + k >= classes) x.at[k] = 0;
      }
    }
    store(row + i, x);
  }
}

}  // namespace

void cross_entropy(Dtype dtype, Address logits, Address targets, Address losses, Matrix shape,
                   int classes, std::int64_t ignore_index, float smoothing, float gain,
                   Address stream) {
  if (shape.rows == 0) return;
  const int threads = std::min(ceil_div(shape.width, 32 * 8 * 4) * 32, 512);
  dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    cross_entropy_kernel<<<static_cast<unsigned>(shape.rows), threads, 0, as_stream(stream)>>>(
        as<T>(logits), as<const std::int64_t>(targets), as<float>(losses), shape.width, classes,
        ignore_index, smoothing, gain);
  });
  check_launch("cross_entropy");
}

}  // namespace stepgraph
