// Adds up the partial sums that other kernels leave, for many matrices in one launch.
//
// Launch: a block takes 32 columns of one matrix, and its rows 32 at a time, in a fixed order.
#include <algorithm>

#include "common/columns.cuh"

namespace stepgraph {
namespace {

constexpr int kColumns = 32, kRowsAtOnce = 32, kLanes = kColumns / 4;
constexpr int kMostAtOnce = 112;  // a kernel's arguments have 4 KB

struct Batch {
  ColumnSums sums[kMostAtOnce];
  int first_block[kMostAtOnce];
  int count;
};

template <int N>
__device__ Pack<float, N> sum_of_rows(const ColumnSums& own, int column) {
  Pack<float, N> sum{};
#pragma unroll 4
  for (int row = threadIdx.y; row < own.rows; row += kRowsAtOnce) {
    const auto part =
        load<N>(as<const float>(own.partials) + std::int64_t{row} * own.width + column);
#pragma unroll
    for (int k = 0; k < N; ++k) sum.at[k] += part.at[k];
  }
  return sum;
}

__global__ void __launch_bounds__(kLanes* kRowsAtOnce)
    column_sums_kernel(const __grid_constant__ Batch batch) {
  __shared__ float scratch[kRowsAtOnce][kColumns + 1];
  int which = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (which + step < batch.count && batch.first_block[which + step] <= blockIdx.x) which += step;
  }
  const ColumnSums& own = batch.sums[which];
  const int first = (blockIdx.x - batch.first_block[which]) * kColumns, offset = threadIdx.x * 4;
  Pack<float, 4> part{};
  if (own.width % 4 == 0) {
    if (first + offset < own.width) part = sum_of_rows<4>(own, first + offset);
  } else {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (first + offset + k < own.width)
        part.at[k] = sum_of_rows<1>(own, first + offset + k).at[0];
    }
  }
#pragma unroll
  for (int k = 0; k < 4; ++k) scratch[threadIdx.y][offset + k] = part.at[k];
  __syncthreads();
  const int thread = threadIdx.y * kLanes + threadIdx.x, column = first + thread;
  if (thread >= kColumns || column >= own.width) return;
  float sum = 0;
#pragma unroll
  for (int row = 0; row < kRowsAtOnce; ++row) sum += scratch[row][thread];
  switch (own.dtype) {
    case Dtype::f32: as<float>(own.target)[column] = sum; break;
    case Dtype::f16: as<__half>(own.target)[column] = sum; break;
    case Dtype::bf16: as<__nv_bfloat16>(own.target)[column] = sum; break;
  }
}

}  // namespace

int most_partial_rows() { return multiprocessors(); }

void finish_column_sums(const std::vector<ColumnSums>& all, Address stream) {
  for (std::size_t done = 0; done < all.size(); done += kMostAtOnce) {
    Batch batch{};
    batch.count = std::min<std::size_t>(all.size() - done, kMostAtOnce);
    int blocks = 0;
    for (int i = 0; i < batch.count; ++i) {
      batch.sums[i] = all[done + i], batch.first_block[i] = blocks;
      blocks += ceil_div(batch.sums[i].width, kColumns);
    }
    column_sums_kernel<<<blocks, dim3(kLanes, kRowsAtOnce), 0, as_stream(stream)>>>(batch);
    check_launch("finish_column_sums");
  }
}

}  // namespace stepgraph
