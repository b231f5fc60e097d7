// Bias, dropout, residual add, layer or RMS norm and the cast, in one kernel each way.
//
//   sum = residual + mask * keep_scale * (x + bias)
//   y = (sum - mean) * rstd * weight + shift          RMS norm has mean = 0
//
// Bytes per element (half x, fp32 residual, half y)
//   forward:   reads x and residual (6), writes sum, y and the normalized sum in half (8)
//   backward:  reads the last, sum's gradient and y's (8), writes those of residual and x (6)
//   The gradients of weight, shift and bias are column sums, kept in registers on the way.
//
// Launch: a row belongs to blockDim.x threads, 8 elements each, which meet at a barrier of their
// own, so the rows of a block do not wait for each other. Narrow rows share a warp. Sums use a
// fixed order.
//
// Reference: add_norm in _ops/norm.
#include <algorithm>

#include "common/columns.cuh"
#include "common/random.cuh"
#include "norm/norm.h"

namespace stepgraph {
namespace {

constexpr int kMostThreads = kWidestNorm / 8, kMostPlainThreads = 1024;
constexpr int kFewestThreads = 8;    // of a row
constexpr int kMostRowsAtOnce = 15;  // a block has 16 barriers, and __syncthreads takes one

// Sums over the threads of one row. Calls alternate between two slots, so one barrier is enough.
class RowSums {
 public:
  __device__ __forceinline__ float2 operator()(float a, float b) {
    __shared__ float2 of_warp[2][kMostPlainThreads / 32];
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      const float2 other{__shfl_xor_sync(~0u, a, step), __shfl_xor_sync(~0u, b, step)};
      if (step < kFewestThreads || step < blockDim.x) a += other.x, b += other.y;
    }
    const int warps = blockDim.x / 32;
    if (warps <= 1) return {a, b};
    float2* slots = of_warp[turn_ ^= 1] + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = {a, b};
    asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.y + 1), "r"(blockDim.x) : "memory");
    float2 total{0, 0};
#pragma unroll 4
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

// Like load_if, for a row's own elements. They pass L1 by, which is left to the weights.
template <typename T>
__device__ __forceinline__ Pack<T, 8> load_once_if(Address base, std::int64_t index, bool inside) {
  uint4 pieces[sizeof(T) / 2] = {};
  if (inside && base) {
    const auto* source = reinterpret_cast<const uint4*>(as<const T>(base) + index);
#pragma unroll
    for (uint4& piece : pieces) {
      asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                   : "l"(source++));
    }
  }
  Pack<T, 8> raw;
  memcpy(&raw, pieces, sizeof raw);
  return raw;
}

// A norm's weight and shift, at this thread's columns.
class Affine {
 public:
  __device__ __forceinline__ void fetch(Address weight, Address shift, int column, bool inside) {
    if (inside && weight) weight_ = load<8>(as<const float>(weight) + column);
    shift_ = load_if<float>(shift, column, inside);
  }

  __device__ __forceinline__ Octet normalize(Octet sum, float mean, float rstd) const {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      sum.at[k] = fmaf(__fsub_rn(sum.at[k], mean) * rstd, weight_.at[k], shift_.at[k]);
    }
    return sum;
  }

 private:
  Octet weight_ = {1, 1, 1, 1, 1, 1, 1, 1}, shift_{};
};

// A plain norm is a decoder's: an RMS norm with no bias, dropout or shift, and no y in fp32. Its
// kernels are compiled without those, since otherwise their instructions bound them, not memory.
bool is_plain(const AddNorm& op) {
  return op.rms && !(op.bias || op.mask || op.shift || op.y_wide);
}

template <bool kPlain>
__device__ __forceinline__ AddNorm known(AddNorm op) {
  if (kPlain) op.rms = true, op.bias = op.mask = op.shift = op.y_wide = 0;
  return op;
}

// Chained, it has twice the weights to wait for, and spends registers on fetching them early.
template <typename Narrow, typename Carried, bool kChained, bool kPlain = false>
__global__ void __maxnreg__(kChained ? 56 : 40)
    forward_kernel(AddNorm given, NormNeighbours neighbours, Matrix shape, float eps) {
  const AddNorm op = known<kPlain>(given);
  const std::int64_t row = static_cast<std::int64_t>(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= shape.rows) return;
  const int column = threadIdx.x * 8;
  const bool inside = column < shape.width;
  const std::int64_t index = row * shape.width + column;
  const auto x = load_once_if<Narrow>(op.x, index, inside);
  auto residual = load_once_if<Carried>(op.residual, index, inside);
  const float2 statistics = kChained ? as<const float2>(neighbours.statistics)[row] : float2{};
  const auto bias = load_if<Narrow>(op.bias, column, inside);
  const float keep_scale = op.mask ? *as<const float>(op.keep_scale) : 1;
  Affine earlier, own;
  if (kChained) earlier.fetch(neighbours.weight, neighbours.shift, column, inside);
  unsigned kept = 0xff;
  if (inside && op.mask) {
    kept = neighbours.seed ? draw_octet(neighbours.seed, index / 8, neighbours.threshold)
                           : as<const std::uint8_t>(op.mask)[index / 8];
  }
  if constexpr (kChained) {
    if (inside) residual = earlier.normalize(residual, statistics.x, statistics.y);
  }
  Octet sum;
  float total = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const float branch = static_cast<float>(x.at[k]) + static_cast<float>(bias.at[k]);
    const float exact =
        fmaf(branch, kept >> k & 1 ? keep_scale : 0, static_cast<float>(residual.at[k]));
    // Rounded as it is stored, so that the backward sees what was normalized.
    total += sum.at[k] = static_cast<float>(static_cast<Carried>(exact));
  }
  if (kChained) own.fetch(op.weight, op.shift, column, inside);
  if (inside) store_if<Carried>(op.sum, index, sum);
  if (inside && op.mask && neighbours.seed) as<std::uint8_t>(op.mask)[index / 8] = kept;
  RowSums row_sums;
  const float mean = op.rms ? 0 : row_sums(total, 0).x / shape.width;
  float squares = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) squares += (sum.at[k] - mean) * (sum.at[k] - mean);
  const float rstd = rsqrtf(row_sums(inside ? squares : 0, 0).x / shape.width + eps);
  if (!inside) return;
  if (threadIdx.x == 0) as<float2>(op.statistics)[row] = {mean, rstd};
  if (!kChained) own.fetch(op.weight, op.shift, column, inside);
  store_if<Narrow>(op.normal, index, Affine().normalize(sum, mean, rstd));
  sum = own.normalize(sum, mean, rstd);
  store_if<float>(op.y_wide, index, sum);
  store_if<Narrow>(op.y_narrow, index, sum);
}

// Kept is the type of the sum, or of the normalized sum. A plain one needs fewer registers.
template <typename Narrow, typename Carried, typename Kept, bool kPlain>
__global__ void __launch_bounds__(kPlain ? kMostPlainThreads : kMostThreads, 1)
    backward_kernel(AddNorm given, AddNorm gradients, Matrix shape) {
  __shared__ Octet scratch[kMostPlainThreads];
  const AddNorm op = known<kPlain>(given), d = known<kPlain>(gradients);
  const int column = threadIdx.x * 8;
  const float keep_scale = op.mask ? *as<const float>(op.keep_scale) : 1;
  const Address kept_at = op.normal ? op.normal : op.sum;
  Octet dweight{}, dshift{}, dbias{};
  RowSums row_sums;
  // All rows of a block pass the same number of barriers, which racecheck needs to follow them.
  for (std::int64_t first = blockIdx.x * blockDim.y; first < shape.rows;
       first += gridDim.x * blockDim.y) {
    const std::int64_t row = first + threadIdx.y;
    const bool inside = column < shape.width && row < shape.rows;
    const std::int64_t index = row * shape.width + column;
    const auto sum = load_once_if<Kept>(kept_at, index, inside);
    const auto dsum = load_once_if<Carried>(d.sum, index, inside);
    const auto dy_narrow = load_once_if<Narrow>(d.y_narrow, index, inside);
    Octet g = load_once_if<float>(d.y_wide, index, inside);
    const unsigned kept = inside && op.mask ? as<const std::uint8_t>(op.mask)[index / 8] : 0xff;
    const float2 statistics = inside ? as<const float2>(op.statistics)[row] : float2{};
    const Octet weight = load_if<float>(op.weight, column, inside);
    const float2 normalizing = op.normal ? float2{0, 1} : statistics;
    Octet normal;
    float along_ones = 0, along_normal = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      normal.at[k] = (static_cast<float>(sum.at[k]) - normalizing.x) * normalizing.y;
      g.at[k] += static_cast<float>(dy_narrow.at[k]);
      dweight.at[k] += g.at[k] * normal.at[k], dshift.at[k] += g.at[k];
      g.at[k] *= op.weight ? weight.at[k] : 1;
      along_ones += g.at[k], along_normal += g.at[k] * normal.at[k];
    }
    const float2 along = row_sums(op.rms ? 0 : along_ones, along_normal);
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
  auto leave = [&](Address partials, const Octet& own) {
    if (!partials) return;
    const Octet sums = sum_over_y(own, scratch);
    if (threadIdx.y == 0 && column < shape.width)
      store(as<float>(partials) + blockIdx.x * shape.width + column, sums);
  };
  leave(d.weight, dweight), leave(d.shift, dshift), leave(d.bias, dbias);
}

dim3 block_for(int width, int threads) {
  int across = ceil_div(width, 32 * 8) * 32;
  if (across > 32) return dim3(across, std::clamp(threads / across, 1, kMostRowsAtOnce));
  while (across > kFewestThreads && across * 4 >= width) across /= 2;
  return dim3(across, threads / across);
}

template <typename Body>
void dispatch_pair(const AddNorm& op, Body body) {
  dispatch(op.narrow, [&](auto narrow) {
    op.carried == Dtype::f32 ? body(narrow, float{}) : body(narrow, narrow);
  });
}

}  // namespace

void add_norm_forward(AddNorm op, NormNeighbours neighbours, Matrix shape, float eps,
                      Address stream) {
  if (shape.rows == 0) return;
  const dim3 block = block_for(shape.width, kMostThreads / 2);
  const unsigned blocks = static_cast<unsigned>(ceil_div<std::int64_t>(shape.rows, block.y));
  dispatch_pair(op, [&](auto narrow, auto carried) {
    using Narrow = decltype(narrow);
    const auto kernel = neighbours.statistics ? forward_kernel<Narrow, float, true>
                        : is_plain(op) ? forward_kernel<Narrow, decltype(carried), false, true>
                                       : forward_kernel<Narrow, decltype(carried), false>;
    kernel<<<blocks, block, 0, as_stream(stream)>>>(op, neighbours, shape, eps);
  });
  check_launch("add_norm_forward");
}

void add_norm_backward(AddNorm op, AddNorm d, Matrix shape, Address stream) {
  d.rms = op.rms;
  const bool plain = is_plain(op) && is_plain(d);
  const dim3 block = block_for(shape.width, plain ? kMostPlainThreads : kMostThreads);
  dispatch_pair(op, [&](auto narrow, auto carried) {
    const auto kernel_for = [&](auto kept) {
      using Narrow = decltype(narrow);
      using Carried = decltype(carried);
      return plain ? backward_kernel<Narrow, Carried, decltype(kept), true>
                   : backward_kernel<Narrow, Carried, decltype(kept), false>;
    };
    const auto kernel = op.normal ? kernel_for(narrow) : kernel_for(carried);
    kernel<<<most_partial_rows(), block, 0, as_stream(stream)>>>(op, d, shape);
  });
  check_launch("add_norm_backward");
}

}  // namespace stepgraph
