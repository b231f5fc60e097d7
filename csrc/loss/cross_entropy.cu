// Cross-entropy and its gradient in one kernel. Neither fp32 logits nor probabilities are ever
// written: the gradient replaces the logits where they lie.
//
//   x = cap * tanh(logits / cap), or the logits               n = logsumexp(x)
//   loss = n - (1 - s) * x[target] - s * mean(x)              s is the label smoothing
//   dx = (a + b + 2 c n) * softmax(x) - a * ((1 - s) * onehot(target) + s / classes)
//
// where a, b and c are the cotangents of the loss, of n and of n squared.
//
// Bytes per element (half precision): 4. A block reads its row twice, the second time from L2.
// A target out of range gives NaN, so the update is skipped.
//
// Reference: linear_token_losses in _ops/cross_entropy.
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

template <typename T, bool kCapped>
__global__ void __launch_bounds__(1024) cross_entropy_kernel(CrossEntropy op, int width) {
  auto exponential = [](float v) { return sizeof(T) == 4 ? expf(v) : __expf(v); };
  const float inverse_cap = 1 / op.softcap;
  auto capped = [&](float v) {
    if (!kCapped) return v;
    // The hardware's tanh errs by as much as a rounding to fp16.
    if (!std::is_same_v<T, __nv_bfloat16>) return op.softcap * tanhf(v * inverse_cap);
    asm("tanh.approx.f32 %0, %1;" : "=f"(v) : "f"(v * inverse_cap));
    return op.softcap * v;
  };
  auto of_row = [](Address at) { return at ? as<const float>(at)[blockIdx.x] : 0; };
  T* row = as<T>(op.logits) + static_cast<std::int64_t>(blockIdx.x) * width;
  const std::int64_t given = as<const std::int64_t>(op.targets)[blockIdx.x];
  const int first = threadIdx.x * 8, stride = blockDim.x * 8, classes = op.classes;
  const float smoothing = op.smoothing;
  const bool ignored = given == op.ignore_index;
  if (ignored && !op.normalizers) {
    if (threadIdx.x == 0) as<float>(op.losses)[blockIdx.x] = 0;
    for (int i = first; op.of_losses && i < width; i += stride) store(row + i, Octet{});
    return;
  }
  const bool valid = given >= 0 && given < classes;
  const int target = valid ? static_cast<int>(given) : 0;
  const float chosen = capped(static_cast<float>(row[target]));

  float top = -FLT_MAX, mass = 0, total = 0;
  auto include = [&](Octet x, int count) {
    float highest = top;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      if (k < count)
        total += x.at[k] = capped(x.at[k]);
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
  const float log_mass =
      valid || ignored ? logf(block_sum(mass * exponential(top - row_top))) : NAN;
  const float mean = smoothing > 0 ? block_sum(total) / classes : 0;
  if (threadIdx.x == 0) {
    const float loss =
        log_mass + (1 - smoothing) * (row_top - chosen) + smoothing * (row_top - mean);
    as<float>(op.losses)[blockIdx.x] = ignored ? 0 : loss;
    if (op.normalizers) as<float>(op.normalizers)[blockIdx.x] = row_top + log_mass;
  }
  if (!op.of_losses) return;

  // A mean over no rows has an infinite cotangent, and a gradient of zero.
  const float a = ignored ? 0 : of_row(op.of_losses);
  const float b = of_row(op.of_normalizers) + 2 * (row_top + log_mass) * of_row(op.of_squares);
  const float scale = (a + b) * expf(-log_mass), floor = a * smoothing / classes;
#pragma unroll 2
  for (i = first; i < width; i += stride) {
    Octet x = load<8>(row + i), dx;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      x.at[k] = capped(x.at[k]);
      dx.at[k] = scale * exponential(x.at[k] - row_top) - floor;
    }
    if (i + 8 > classes || (i <= target && target < i + 8)) {
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (i + k == target) dx.at[k] -= a * (1 - smoothing);
        if (i + k >= classes) dx.at[k] = 0;
      }
    }
    if constexpr (kCapped) {
#pragma unroll
      for (int k = 0; k < 8; ++k) dx.at[k] *= 1 - x.at[k] * inverse_cap * (x.at[k] * inverse_cap);
    }
    store(row + i, dx);
  }
}

}  // namespace

void cross_entropy(Dtype dtype, CrossEntropy op, Matrix shape, Address stream) {
  if (shape.rows == 0) return;
  const int threads = std::min(ceil_div(shape.width, 32 * 8 * 4) * 32, 512);
  dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel =
        op.softcap != 0 ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>;
    kernel<<<static_cast<unsigned>(shape.rows), threads, 0, as_stream(stream)>>>(op, shape.width);
  });
  check_launch("cross_entropy");
}

}  // namespace stepgraph
