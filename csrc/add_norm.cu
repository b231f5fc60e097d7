// Bias, dropout, residual add, layer or RMS norm and the cast, in one kernel each way.
//
//   sum = residual + mask * keep_scale * (x + bias)
//   y = (sum - mean) * rstd * weight + shift          RMS norm has mean = 0
//
// Bytes per element (half x, fp32 residual, half y)
//   forward:   reads x and residual (6), writes sum and y (6)
//   backward:  reads sum, its gradient and y's (10), writes those of residual and x (6)
//   The gradients of weight, shift and bias are column sums, kept in registers on the way.
//
// Launch: a row belongs to blockDim.x threads, 8 elements each, which meet at a barrier of their
// own, so the rows of a block do not wait for each other. Sums use a fixed order.
//
// Reference: add_norm in _ops/norm.py.
#include <algorithm>

#include "columns.cuh"

namespace stepgraph {
namespace {

constexpr int kMostThreads = kWidestNorm / 8;
constexpr int kMostRowsAtOnce = 15;  // a block has 16 barriers, and __syncthreads takes one

// Sums over the threads of one row. Calls alternate between two slots, so one barrier is enough.
class RowSums {
 public:
  __device__ __forceinline__ float2 operator()(float a, float b) {
    __shared__ float2 of_warp[2][kMostThreads / 32];
    a = warp_sum(a), b = warp_sum(b);
    const int warps = blockDim.x / 32;
    if (warps == 1) return {a, b};
    float2* slots = of_warp[turn_ ^= 1] + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = {a, b};
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
    float2 total{0, 0};
    for (int warp = 0; warp < warps; ++warp) total.x += slots[warp].x, total.y += slots[warp].y;
    return total;
  }

 private:
  int turn_ = 0;
};

template <typename T>
__device__ __forceinline__ void store_if(Address base, std::int64_t index, const Octet& values) {
  if (base) store(as<T>(base) + index, values);
}

template <typename Narrow, typename Carried>
__global__ void __launch_bounds__(kMostThreads, 2)
    forward_kernel(AddNorm op, Matrix shape, float eps) {
  const std::int64_t row = static_cast<std::int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= shape.rows) return;
  const int column = threadIdx.x * 8;
  const bool inside = column < shape.width;
  const std::int64_t index = row * shape.width + column;
  const auto x = load_if<Narrow>(op.x, index, inside),
             bias = load_if<Narrow>(op.bias, column, inside);
  const auto residual = load_if<Carried>(op.residual, index, inside);
  const unsigned kept = inside && op.mask ? as<const std::uint8_t>(op.mask)[index / 8] : 0xff;
  const float keep_scale = op.mask ? *as<const float>(op.keep_scale) : 1;
  Octet sum;
  float total = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const float branch = (static_cast<float>(x.at[k]) + static_cast<float>(bias.at[k])) *
                         (kept >> k & 1 ? keep_scale : 0);
    // Rounded as it is stored, so that the backward sees what was normalized.
    sum.at[k] =
        static_cast<float>(static_cast<Carried>(static_cast<float>(residual.at[k]) + branch));
    total += sum.at[k];
  }
  if (inside) store_if<Carried>(op.sum, index, sum);
  RowSums row_sums;
  const float mean = op.rms ? 0 : row_sums(total, 0).x / shape.width;
  float squares = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) sum.at[k] -= mean, squares += sum.at[k] * sum.at[k];
  const float rstd = rsqrtf(row_sums(inside ? squares : 0, 0).x / shape.width + eps);
  if (threadIdx.x == 0) as<float2>(op.statistics)[row] = {mean, rstd};
  if (!inside) return;
  const Octet weight = load_if<float>(op.weight, column), shift = load_if<float>(op.shift, column);
#pragma unroll
  for (int k = 0; k < 8; ++k)
    sum.at[k] = sum.at[k] * rstd * (op.weight ? weight.at[k] : 1) + shift.at[k];
  store_if<float>(op.y_wide, index, sum);
  store_if<Narrow>(op.y_narrow, index, sum);
}

template <typename Narrow, typename Carried>
__global__ void __launch_bounds__(kMostThreads, 1)
    backward_kernel(AddNorm op, AddNorm d, Matrix shape, float* partials) {
  __shared__ Octet scratch[kMostThreads];
  const int column = threadIdx.x * 8;
  const float keep_scale = op.mask ? *as<const float>(op.keep_scale) : 1;
  Octet dweight{}, dshift{}, dbias{};
  RowSums row_sums;
  // All rows of a block pass the same number of barriers, which racecheck needs to follow them.
  for (std::int64_t first = blockIdx.x * blockDim.y; first < shape.rows;
       first += gridDim.x * blockDim.y) {
    const std::int64_t row = first + threadIdx.y;
    const bool inside = column < shape.width && row < shape.rows;
    const std::int64_t index = row * shape.width + column;
    const auto sum = load_if<Carried>(op.sum, index, inside),
               dsum = load_if<Carried>(d.sum, index, inside);
    const auto dy_narrow = load_if<Narrow>(d.y_narrow, index, inside);
    Octet g = load_if<float>(d.y_wide, index, inside);
    const unsigned kept = inside && op.mask ? as<const std::uint8_t>(op.mask)[index / 8] : 0xff;
    const float2 statistics = inside ? as<const float2>(op.statistics)[row] : float2{};
    const Octet weight = load_if<float>(op.weight, column, inside);
    Octet normal;
    float along_ones = 0, along_normal = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      normal.at[k] = (static_cast<float>(sum.at[k]) - statistics.x) * statistics.y;
      g.at[k] += static_cast<float>(dy_narrow.at[k]);
      dweight.at[k] += g.at[k] * normal.at[k], dshift.at[k] += g.at[k];
      g.at[k] *= op.weight ? weight.at[k] : 1;
      along_ones += g.at[k], along_normal += g.at[k] * normal.at[k];
    }
    const float2 along = row_sums(along_ones, along_normal);
    if (!inside) continue;
    const float offset = op.rms ? 0 : along.x / shape.width, slope = along.y / shape.width;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      g.at[k] =
          (g.at[k] - offset - normal.at[k] * slope) * statistics.y + static_cast<float>(dsum.at[k]);
    }
    store_if<Carried>(d.residual, index, g);
#pragma unroll
    for (int k = 0; k < 8; ++k) g.at[k] *= kept >> k & 1 ? keep_scale : 0, dbias.at[k] += g.at[k];
    store_if<Narrow>(d.x, index, g);
  }
  auto leave = [&](int which, const Octet& own) {
    const Octet sums = sum_over_y(own, scratch);
    if (threadIdx.y == 0 && column < shape.width)
      store(partials + (blockIdx.x * 3 + which) * shape.width + column, sums);
  };
  if (d.weight) leave(0, dweight);
  if (d.shift) leave(1, dshift);
  if (d.bias) leave(2, dbias);
}

dim3 block_for(int width, int threads) {
  const int across = ceil_div(width, 32 * 8) * 32;
  return dim3(across, std::clamp(threads / across, 1, kMostRowsAtOnce));
}

template <typename Body>
void dispatch_pair(const AddNorm& op, Body body) {
  dispatch(op.narrow, [&](auto narrow) {
    op.carried == Dtype::f32 ? body(narrow, float{}) : body(narrow, narrow);
  });
}

}  // namespace

void add_norm_forward(AddNorm op, Matrix shape, float eps, Address stream) {
  if (shape.rows == 0) return;
  const dim3 block = block_for(shape.width, kMostThreads / 2);
  const unsigned blocks = static_cast<unsigned>(ceil_div<std::int64_t>(shape.rows, block.y));
  dispatch_pair(op, [&](auto narrow, auto carried) {
    forward_kernel<decltype(narrow), decltype(carried)>
        <<<blocks, block, 0, as_stream(stream)>>>(op, shape, eps);
  });
  check_launch("add_norm_forward");
}

void add_norm_backward(AddNorm op, AddNorm d, Matrix shape, Address partials, Address stream) {
  const dim3 block = block_for(shape.width, kMostThreads);
  const int blocks = static_cast<int>(std::clamp<std::int64_t>(
      ceil_div<std::int64_t>(shape.rows, block.y), 1, most_partial_rows()));
  dispatch_pair(op, [&](auto narrow, auto carried) {
    backward_kernel<decltype(narrow), decltype(carried)>
        <<<blocks, block, 0, as_stream(stream)>>>(op, d, shape, as<float>(partials));
  });
  check_launch("add_norm_backward");
  if (d.weight || d.shift || d.bias) {
    const ColumnTargets targets{{d.weight, d.shift, d.bias}, {Dtype::f32, Dtype::f32, op.narrow}};
    finish_column_sums(as<float>(partials), blocks, 3, shape.width, targets, stream);
  }
}

}  // namespace stepgraph
