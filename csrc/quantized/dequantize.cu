// Writes out a weight that is stored in 4 or 8 bits, for the matmul that follows.
//
//   element = level[code] * scale of its block
//
// Bytes per element (4 bits, half precision): reads 0.53 and writes 2. Beside a matmul over
//   thousands of tokens that is little, and every fused layer can read the result as it is.
//
// Launch: a thread takes 8 elements of each of kRows rows, and has all their loads in flight at
// once.
//
// Reference: dequantize_rows in _ops/quantized.
#include <algorithm>

#include "common/common.cuh"
#include "quantized/quantized.h"

namespace stepgraph {
namespace {

constexpr int kBlock = 64, kThreads = 128, kRows = 4;

struct Levels {
  float at[16];
};

__device__ __forceinline__ float scale_at(const std::uint8_t* scales, Dtype dtype, int block) {
  if (dtype == Dtype::f32) return reinterpret_cast<const float*>(scales)[block];
  if (dtype == Dtype::f16) return reinterpret_cast<const __half*>(scales)[block];
  return reinterpret_cast<const __nv_bfloat16*>(scales)[block];
}

template <typename T, int kBits>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const std::uint8_t* bytes, int rows, int code_bytes, int row_bytes,
                      Dtype scale_dtype, const __grid_constant__ Levels given, T* matrix) {
  __shared__ float levels[16];  // a bank for each, so that any codes are looked up at once
  if (threadIdx.x < 16) levels[threadIdx.x] = given.at[threadIdx.x];
  __syncthreads();
  const int octets = code_bytes / kBits, across = ceil_div(octets, kThreads);
  const int octet = blockIdx.x % across * kThreads + threadIdx.x;
  const std::int64_t first = blockIdx.x / across * kRows;
  if (octet >= octets) return;
  unsigned codes[kRows][kBits / 4];
  float scales[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const std::uint8_t* row = bytes + (first + i < rows ? first + i : first) * row_bytes;
#pragma unroll
    for (int word = 0; word < kBits / 4; ++word) {
      codes[i][word] = reinterpret_cast<const unsigned*>(row + octet * kBits)[word];
    }
    scales[i] = scale_at(row + code_bytes, scale_dtype, octet * 8 / kBlock);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    Pack<float, 8> values;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const unsigned code = codes[i][k * kBits / 32] >> k * kBits % 32;
      const float level =
          kBits == 4 ? levels[code & 15] : static_cast<std::int8_t>(code) * (1.f / 127);
      values.at[k] = level * scales[i];
    }
    if (first + i < rows) store(matrix + ((first + i) * octets + octet) * 8, values);
  }
}

}  // namespace

void dequantize(QuantizedRows given, Dtype dtype, Address matrix, Address stream) {
  if (given.rows == 0) return;
  Levels levels;
  std::copy(given.levels.begin(), given.levels.end(), levels.at);
  const int blocks =
      ceil_div(given.rows, kRows) * ceil_div(given.code_bytes / given.bits, kThreads);
  dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = given.bits == 4 ? dequantize_kernel<T, 4> : dequantize_kernel<T, 8>;
    kernel<<<blocks, kThreads, 0, as_stream(stream)>>>(as<const std::uint8_t>(given.at), given.rows,
                                                       given.code_bytes, given.row_bytes,
                                                       given.scales, levels, as<T>(matrix));
  });
  check_launch("dequantize");
}

}  // namespace stepgraph
