// Reading a chunk's gradient, whatever its dtype, alignment and length.
#pragma once

#include "common.cuh"
#include "optimizer.h"

namespace stepgraph {

constexpr int kThreads = 256;
using Quad = Pack<float, 4>;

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

// Elements [i, i + N) of `count`; zeros beyond the end.
template <int N, typename T>
__device__ __forceinline__ Pack<float, N> load_bounded(const T* source, int i, int count) {
  if (i + N <= count && reinterpret_cast<Address>(source) % alignof(Pack<T, N>) == 0) {
    return load<N>(source + i);
  }
  Pack<float, N> values;
#pragma unroll
  for (int k = 0; k < N; ++k)
    values.at[k] = i + k < count ? static_cast<float>(source[i + k]) : 0.f;
  return values;
}

// Calls `body` with a typed pointer to the chunk's gradient.
template <typename Body>
__device__ __forceinline__ void with_gradient(const DeviceTable& table, const Chunk& chunk,
                                              Body body) {
  const Address gradient = table.gradients[chunk.segment_index];
  switch (table.segments[chunk.segment_index].gradient_type) {
    case Dtype::f32: return body(as<const float>(gradient) + chunk.start);
    case Dtype::f16: return body(as<const __half>(gradient) + chunk.start);
    case Dtype::bf16: return body(as<const __nv_bfloat16>(gradient) + chunk.start);
  }
}

}  // namespace stepgraph
