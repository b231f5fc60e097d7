// Training batch norm on channels-last images, fused with the residual add, ReLU and max-pool,
// or with SiLU, whose slope the backward computes from x again.
//
// Each direction takes three launches: column sums, a small kernel that finishes them, and the
// elementwise part, which walks the rows backwards to find the latest ones still in L2.
//
// Bytes per element (half precision)
//   forward:   reads x twice, writes y (6); a residual adds 2
//   backward:  reads x and dy twice, writes dx (10); a residual and a second dy add 2 each
//
// Sums use a fixed order, and are taken around the first row, which keeps the variance accurate.
//
// Reference: fused_batch_norm in _ops/batch_norm.
#include "batch_norm/batch_norm.cuh"
#include "common/activations.cuh"

namespace stepgraph {
namespace {

using namespace batch_norm;

// Calls `use(row, fetch(row))` on this thread's rows, with kDepth fetches in flight.
template <int kDepth, bool kBackwards, typename Fetch, typename Use>
__device__ __forceinline__ void for_rows(const Place& place, std::int64_t rows, Fetch fetch,
                                         Use use) {
  auto row = [&](std::int64_t step) { return kBackwards ? rows - 1 - step : step; };
  std::int64_t step = place.first;
  for (; step + (kDepth - 1) * place.stride < rows; step += kDepth * place.stride) {
    decltype(fetch(0)) fetched[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) fetched[d] = fetch(row(step + d * place.stride));
#pragma unroll
    for (int d = 0; d < kDepth; ++d) use(row(step + d * place.stride), fetched[d]);
  }
  for (; step < rows; step += place.stride) use(row(step), fetch(row(step)));
}

// Leaves the block's sums of `a` and `b` as its row of partials, which are [blocks][2][width].
__device__ __forceinline__ void leave_sums(const Octet& a, const Octet& b, float* partials,
                                           int width) {
  __shared__ float all[16][kThreads + 8];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
  for (int k = 0; k < 8; ++k) all[k][thread] = a.at[k], all[8 + k][thread] = b.at[k];
  __syncthreads();
  const int value = threadIdx.y, column = (blockIdx.x * blockDim.x + threadIdx.x) * 8 + value % 8;
  if (value >= 16 || column >= width) return;
  float sum = 0;
  for (int y = 0; y < blockDim.y; ++y) sum += all[value][y * blockDim.x + threadIdx.x];
  partials[(blockIdx.y * 2 + value / 8) * width + column] = sum;
}

// For blocks of 8 channels x 128 threads: both totals of a channel, where threadIdx.y is 0.
__device__ __forceinline__ float2 channel_totals(const float* partials, int blocks, int width,
                                                 int channel) {
  __shared__ float2 of_warp[32][8];
  float2 sum{0, 0};
#pragma unroll 5
  for (int block = threadIdx.y; block < blocks; block += 128) {
    sum.x += partials[block * 2 * width + channel],
        sum.y += partials[(block * 2 + 1) * width + channel];
  }
  for (int step = 8; step < 32; step *= 2) {
    sum.x += __shfl_xor_sync(0xffffffffu, sum.x, step),
        sum.y += __shfl_xor_sync(0xffffffffu, sum.y, step);
  }
  if (threadIdx.y % 4 == 0) of_warp[threadIdx.y / 4][threadIdx.x] = sum;
  __syncthreads();
  sum = {0, 0};
  if (threadIdx.y == 0) {
    for (int warp = 0; warp < 32; ++warp)
      sum.x += of_warp[warp][threadIdx.x].x, sum.y += of_warp[warp][threadIdx.x].y;
  }
  return sum;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    statistics_kernel(const T* x, Matrix shape, float* partials) {
  const Place place;
  Octet sums{}, squares{};
  if (place.column < shape.width) {
    const Octet origin = load<8>(x + place.column);
    for_rows<4, false>(
        place, shape.rows,
        [&](std::int64_t row) { return load_raw<8>(x + row * shape.width + place.column); },
        [&](std::int64_t, const Pack<T, 8>& raw) {
#pragma unroll
          for (int k = 0; k < 8; ++k) {
            const float d = static_cast<float>(raw.at[k]) - origin.at[k];
            sums.at[k] += d, squares.at[k] += d * d;
          }
        });
  }
  leave_sums(sums, squares, partials, shape.width);
}

template <typename T>
__global__ void finish_statistics_kernel(BatchNorm op, Matrix shape, const float* partials,
                                         int blocks, const float* weight, const float* mean,
                                         const float* variance, float* new_mean,
                                         float* new_variance, float momentum, float eps) {
  const int channel = blockIdx.x * 8 + threadIdx.x;
  const float2 totals = channel_totals(partials, blocks, shape.width, channel);
  if (threadIdx.y != 0) return;
  const float count = shape.rows, offset = totals.x / count;
  float spread = totals.y / count - offset * offset;
  spread = spread < 0 ? 0 : spread;
  const float center = static_cast<float>(as<const T>(op.x)[channel]) + offset;
  const float rstd = 1 / sqrtf(spread + eps);
  as<float>(op.saved)[channel] = center;
  as<float>(op.saved)[shape.width + channel] = rstd;
  as<float>(op.saved)[2 * shape.width + channel] = rstd * weight[channel];
  new_mean[channel] = (1 - momentum) * mean[channel] + momentum * center;
  new_variance[channel] =
      (1 - momentum) * variance[channel] + momentum * spread * count / (count - 1);
}

template <typename T>
struct Inputs {
  Pack<T, 8> x, other;
  unsigned alive;
};

template <typename T>
__device__ __forceinline__ Activated silu(float x) {
  return activate<Activation::silu, sizeof(T) == 4>(x);
}

template <typename T, bool kSilu>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    normalize_kernel(BatchNorm op, Matrix shape) {
  const Place place;
  if (place.column >= shape.width) return;
  const Normalizer normalize(op, place.column, shape.width);
  for_rows<4 / sizeof(T), true>(
      place, shape.rows,
      [&](std::int64_t row) {
        const std::int64_t index = row * shape.width + place.column;
        return Inputs<T>{load_raw<8>(as<const T>(op.x) + index), load_if<T>(op.residual, index)};
      },
      [&](std::int64_t row, const Inputs<T>& in) {
        Octet y;
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          const float z = normalize(static_cast<float>(in.x.at[k]), k);
          y.at[k] = kSilu ? silu<T>(z).value : z + static_cast<float>(in.other.at[k]);
        }
        store_result<T>(op, row * shape.width + place.column, y);
      });
}

// Sums g and g * (x - mean), where g is y's gradient after the activation.
template <typename T, bool kSilu>
__global__ void __launch_bounds__(kThreads, kHeavyBlocksPerSm)
    gradient_sums_kernel(BatchNorm op, const T* x, Matrix shape, const T* dy, Address dy2, T* gated,
                         float* partials) {
  struct Row {
    Inputs<T> in;
    Pack<T, 8> dy2;
  };
  const Place place;
  Octet sums{}, products{};
  if (place.column < shape.width) {
    const Normalizer normalize(op, place.column, shape.width);
    for_rows<4 / sizeof(T), false>(
        place, shape.rows,
        [&](std::int64_t row) {
          const std::int64_t index = row * shape.width + place.column;
          const unsigned alive = op.alive ? as<const std::uint8_t>(op.alive)[index / 8] : 0xff;
          return Row{{load_raw<8>(x + index), load_raw<8>(dy + index), alive},
                     load_if<T>(dy2, index)};
        },
        [&](std::int64_t row, const Row& r) {
          Octet g;
#pragma unroll
          for (int k = 0; k < 8; ++k) {
            g.at[k] = r.in.alive >> k & 1
                          ? static_cast<float>(r.in.other.at[k]) + static_cast<float>(r.dy2.at[k])
                          : 0;
            if (kSilu) g.at[k] *= silu<T>(normalize(static_cast<float>(r.in.x.at[k]), k)).slope;
            sums.at[k] += g.at[k], products.at[k] += g.at[k] * (static_cast<float>(r.in.x.at[k]) -
                                                                normalize.mean.at[k]);
          }
          if (gated) store(gated + row * shape.width + place.column, g);
        });
  }
  leave_sums(sums, products, partials, shape.width);
}

// dx = terms[0] * g + terms[1] * (x - mean) + terms[2]
__global__ void finish_gradient_kernel(BatchNorm op, Matrix shape, const float* partials,
                                       int blocks, float* terms, float* dweight, float* dbias) {
  const int channel = blockIdx.x * 8 + threadIdx.x;
  const float2 totals = channel_totals(partials, blocks, shape.width, channel);
  if (threadIdx.y != 0) return;
  const float rstd = as<const float>(op.saved)[shape.width + channel],
              scale = as<const float>(op.saved)[2 * shape.width + channel];
  dbias[channel] = totals.x, dweight[channel] = totals.y * rstd;
  terms[channel] = scale;
  terms[shape.width + channel] = -scale * rstd * rstd * totals.y / shape.rows;
  terms[2 * shape.width + channel] = -scale * totals.x / shape.rows;
}

template <typename T, bool kSilu>
__global__ void __launch_bounds__(kThreads, kSilu ? kHeavyBlocksPerSm : kBlocksPerSm)
    input_gradient_kernel(BatchNorm op, Matrix shape, const T* g, const std::uint8_t* alive,
                          const float* terms, T* dx) {
  const Place place;
  if (place.column >= shape.width) return;
  const InputGradient gradient(op, terms, place.column, shape.width);
  const Normalizer normalize(op, place.column, shape.width);
  for_rows<4 / sizeof(T), true>(
      place, shape.rows,
      [&](std::int64_t row) {
        const std::int64_t index = row * shape.width + place.column;
        return Inputs<T>{load_raw<8>(as<const T>(op.x) + index), load_raw<8>(g + index),
                         alive ? alive[index / 8] : 0xffu};
      },
      [&](std::int64_t row, const Inputs<T>& in) {
        Octet of_y = convert<float>(in.other);
#pragma unroll
        for (int k = 0; kSilu && k < 8; ++k)
          of_y.at[k] *= silu<T>(normalize(static_cast<float>(in.x.at[k]), k)).slope;
        store(dx + row * shape.width + place.column, gradient(of_y, in.x, in.alive));
      });
}

Matrix result_shape(const BatchNorm& op, Matrix shape) {
  const Pool& pool = op.pool;
  if (pool.size)
    shape.rows = shape.rows / (pool.height * pool.width) * pool.pooled_height * pool.pooled_width;
  return shape;
}

const dim3 kFinishBlock(8, 128);

}  // namespace

int batch_norm_scratch_rows() { return 2 * kBlocksPerSm * multiprocessors() + 3; }

void batch_norm_statistics(BatchNorm op, Matrix shape, Address weight, Address mean,
                           Address variance, Address new_mean, Address new_variance, float momentum,
                           float eps, Address scratch, Address stream) {
  const cudaStream_t on = as_stream(stream);
  const Launch in(shape);
  dispatch(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    statistics_kernel<<<in.grid, in.block, 0, on>>>(as<const T>(op.x), shape, as<float>(scratch));
    finish_statistics_kernel<T><<<shape.width / 8, kFinishBlock, 0, on>>>(
        op, shape, as<float>(scratch), in.grid.y, as<float>(weight), as<float>(mean),
        as<float>(variance), as<float>(new_mean), as<float>(new_variance), momentum, eps);
  });
  check_launch("batch_norm_statistics");
}

void batch_norm_apply(BatchNorm op, Matrix shape, Address stream) {
  const cudaStream_t on = as_stream(stream);
  const Launch in(shape);
  dispatch(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (op.pool.size) return normalize_and_pool(op, result_shape(op, shape), on);
    const auto kernel = op.silu ? normalize_kernel<T, true> : normalize_kernel<T, false>;
    kernel<<<in.grid, in.block, 0, on>>>(op, shape);
  });
  check_launch("batch_norm_apply");
}

void batch_norm_backward(BatchNorm op, Matrix shape, Address dy, Address dy2, Address gated,
                         Address dx, Address dweight, Address dbias, Address scratch,
                         Address stream) {
  const cudaStream_t on = as_stream(stream);
  const Matrix result = result_shape(op, shape);
  const Launch out(result, true);
  float *terms = as<float>(scratch), *partials = terms + 3 * shape.width;
  dispatch(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto sums = op.silu ? gradient_sums_kernel<T, true> : gradient_sums_kernel<T, false>;
    sums<<<out.grid, out.block, 0, on>>>(op, as<const T>(op.pool.size ? op.picked : op.x), result,
                                         as<const T>(dy), dy2, as<T>(gated), partials);
    finish_gradient_kernel<<<shape.width / 8, kFinishBlock, 0, on>>>(
        op, shape, partials, out.grid.y, terms, as<float>(dweight), as<float>(dbias));
    if (!dx) return;
    if (op.pool.size) return unpool_gradient(op, shape, gated, terms, dx, on);
    const bool with_slope = op.silu && !gated;
    const Launch in(shape, with_slope);
    const auto kernel =
        with_slope ? input_gradient_kernel<T, true> : input_gradient_kernel<T, false>;
    kernel<<<in.grid, in.block, 0, on>>>(op, shape, as<const T>(gated ? gated : dy),
                                         as<const std::uint8_t>(gated ? 0 : op.alive), terms,
                                         as<T>(dx));
  });
  check_launch("batch_norm_backward");
}

}  // namespace stepgraph
