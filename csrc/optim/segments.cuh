// Reading a chunk's gradient, whatever its dtype, alignment and length.
#pragma once

#include "common/common.cuh"
#include "optim/optimizer.h"

namespace stepgraph {

constexpr int kThreads = 256;
using Quad = Pack<float, 4>;

__host__ __device__ constexpr int bytes_of(Width width) { return 4 >> static_cast<int>(width); }

struct Chunk {
  int segment_index;
  std::int64_t start;  // within the segment
  int count;

  __device__ Chunk(const DeviceTable& table, int chunk)
      : segment_index(table.segment_of_chunk[chunk]) {
    const Segment& segment = table.segments[segment_index];
    start = static_cast<std::int64_t>(chunk - segment.first_chunk) * kChunk;
    count = static_cast<int>(min(segment.count - start, static_cast<std::int64_t>(kChunk)));
  }
};

// Whether one access can read elements [i, i + N) of `count`.
template <int N, typename T>
__device__ __forceinline__ bool fits(const T* source, int i, int count) {
  return i + N <= count && reinterpret_cast<Address>(source) % alignof(Pack<T, N>) == 0;
}

// Where it cannot; zeros beyond the end.
template <int N, typename T>
__device__ __forceinline__ Pack<float, N> load_singly(const T* source, int i, int count) {
  Pack<float, N> values;
#pragma unroll
  for (int k = 0; k < N; ++k)
    values.at[k] = i + k < count ? static_cast<float>(source[i + k]) : 0.f;
  return values;
}

template <int N, typename T>
__device__ __forceinline__ Pack<float, N> load_bounded(const T* source, int i, int count) {
  return fits<N>(source, i, count) ? load<N>(source + i) : load_singly<N>(source, i, count);
}

// Calls `body` with a typed pointer to element `start`.
template <typename Body>
__device__ __forceinline__ void with_type(Address values, Dtype dtype, Body body,
                                          std::int64_t start = 0) {
  switch (dtype) {
    case Dtype::f32: return body(as<const float>(values) + start);
    case Dtype::f16: return body(as<const __half>(values) + start);
    case Dtype::bf16: return body(as<const __nv_bfloat16>(values) + start);
  }
}

template <typename Body>
__device__ __forceinline__ void with_gradient(const DeviceTable& table, const Chunk& chunk,
                                              Body body) {
  with_type(table.gradients[chunk.segment_index], table.segments[chunk.segment_index].gradient_type,
            body, chunk.start);
}

}  // namespace stepgraph
