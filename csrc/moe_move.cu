// Moves the tokens of a mixture of experts to the experts' buffer, and back.
//
// Passes over the [tokens][width] matrix, for k = 2 and a buffer that is just large enough
//   scatter as the dispatch:            reads 1, writes 2
//   gather as the combine:              reads 2, writes 1
//   scatter as the combine's backward:  reads 3, writes 2
//   gather as the dispatch's backward:  reads 2, writes 1
//
// Launch: a warp a token, with the loads of kChoices rows in flight before the first is used.
#include <algorithm>

#include "moe.cuh"

namespace stepgraph {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kDepth = 4;  // loads from one row that a lane has in flight
constexpr int kChoices = 2;

// A lane's share of a row from `first` on: kDepth packs, a warp's width apart. Zeros from `end` on.
template <typename T, int N>
struct Stretch {
  static constexpr int kStep = 32 * N, kLength = kDepth * kStep;
  Pack<T, N> at[kDepth];

  __device__ void read(const T* row, Index first, Index end) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      at[d] = Pack<T, N>{};
      if (first + d * kStep < end) at[d] = load_raw<N>(row + first + d * kStep);
    }
  }
};

// Where a choice's row starts in the buffer, how much of it moves, and its weight.
struct Choice {
  Index start = 0, width = 0;
  float weight = 0;
};

// A program may come from a file, so a row outside the buffer counts as dropped.
__device__ Choice choice_of(Routing shape, Index width, const Index* rows, const float* weights,
                            Index token, int j) {
  if (j >= shape.k) return {};
  const Index row = rows[token * shape.k + j];
  const float weight = weights ? weights[token * shape.k + j] : 1;
  if (row < 0 || row >= shape.experts * shape.capacity) return {};
  return {row * width, width, weight};
}

// The grid's warps are dealt out over the experts, and take turns at the rows beyond their load.
template <typename T, int N>
__device__ void clear_unused(Routing shape, Index width, unsigned warp, Index load, T* buffer) {
  const unsigned experts = shape.experts, expert = warp % experts;
  const unsigned turns = ceil_div(gridDim.x * kWarps - expert, experts);
  const Index used = min(max(load, Index{0}), shape.capacity);
  for (Index slot = used + warp / experts; slot < shape.capacity; slot += turns) {
    T* row = buffer + (expert * shape.capacity + slot) * width;
    for (Index column = threadIdx.x % 32 * N; column < width; column += 32 * N) {
      store(row + column, Pack<float, N>{});
    }
  }
}

template <typename T, int N, bool kDots>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(Routing shape, Index width, const T* tokens, const Index* rows,
                   const Index* loads, const float* weights, const T* other, T* buffer,
                   float* dots) {
  using Part = Stretch<T, N>;
  const unsigned lane = threadIdx.x % 32, warp = blockIdx.x * kWarps + threadIdx.x / 32;
  const Index token = warp;
  await_earlier_kernels();
  const Index load = loads[warp % shape.experts];
  for (int j = 0; j < shape.k && token < shape.tokens; j += kChoices) {
    Choice choices[kChoices];
    float sums[kChoices] = {};
#pragma unroll
    for (int c = 0; c < kChoices; ++c)
      choices[c] = choice_of(shape, width, rows, weights, token, j + c);
    for (Index first = lane * N; first < width; first += Part::kLength) {
      Part own, others[kChoices];
      own.read(tokens + token * width, first, width);
#pragma unroll
      for (int c = 0; c < kChoices; ++c) {
        if (kDots) others[c].read(other + choices[c].start, first, choices[c].width);
      }
#pragma unroll
      for (int c = 0; c < kChoices; ++c) {
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const Index column = first + d * Part::kStep;
          if (column >= choices[c].width) continue;
          Pack<float, N> values = convert<float>(own.at[d]);
#pragma unroll
          for (int i = 0; i < N; ++i) {
            if (kDots) sums[c] += values.at[i] * static_cast<float>(others[c].at[d].at[i]);
            values.at[i] *= choices[c].weight;
          }
          store(buffer + choices[c].start + column, values);
        }
      }
    }
#pragma unroll
    for (int c = 0; c < kChoices; ++c) {
      if (!kDots || j + c >= shape.k) continue;
      const float dot = warp_sum(sums[c]);
      if (lane == 0) dots[token * shape.k + j + c] = dot;
    }
  }
  clear_unused<T, N>(shape, width, warp, load, buffer);
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(Routing shape, Index width, const T* buffer, const Index* rows,
                  const float* weights, T* tokens) {
  using Part = Stretch<T, N>;
  const Index token = blockIdx.x * kWarps + threadIdx.x / 32;
  await_earlier_kernels();
  if (token >= shape.tokens) return;
  for (Index first = threadIdx.x % 32 * N; first < width; first += Part::kLength) {
    Pack<float, N> sums[kDepth] = {};
    for (int j = 0; j < shape.k; j += kChoices) {
      Choice choices[kChoices];
      Part parts[kChoices];
#pragma unroll
      for (int c = 0; c < kChoices; ++c)
        choices[c] = choice_of(shape, width, rows, weights, token, j + c);
#pragma unroll
      for (int c = 0; c < kChoices; ++c)
        parts[c].read(buffer + choices[c].start, first, choices[c].width);
#pragma unroll
      for (int c = 0; c < kChoices; ++c) {
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          const Pack<float, N> values = convert<float>(parts[c].at[d]);
#pragma unroll
          for (int i = 0; i < N; ++i) sums[d].at[i] += choices[c].weight * values.at[i];
        }
      }
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const Index column = first + d * Part::kStep;
      if (column < width) store(tokens + token * width + column, sums[d]);
    }
  }
}

// Calls `body` with an element and with how many of them move at once, given where rows start.
template <typename Body>
void dispatch_packs(Dtype dtype, Index width, Body body) {
  dispatch(dtype, [&](auto zero) {
    constexpr int kWide = 16 / sizeof(zero);
    if (width % kWide == 0) return body(zero, std::integral_constant<int, kWide>{});
    body(zero, std::integral_constant<int, 1>{});
  });
}

}  // namespace

void moe_scatter(Routing shape, Index width, Dtype dtype, Address tokens, Address rows,
                 Address load, Address weights, Address other, Address buffer, Address dots,
                 Address stream) {
  check_shape(shape);
  const unsigned blocks = ceil_div<Index>(std::max<Index>(shape.tokens, shape.experts), kWarps);
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    constexpr int N = decltype(count)::value;
    const auto kernel = other ? &scatter_kernel<T, N, true> : &scatter_kernel<T, N, false>;
    launch_early("moe_scatter", kernel, blocks, kThreads, stream, shape, width, as<const T>(tokens),
                 as<const Index>(rows), as<const Index>(load), as<const float>(weights),
                 as<const T>(other), as<T>(buffer), as<float>(dots));
  });
}

void moe_gather(Routing shape, Index width, Dtype dtype, Address buffer, Address rows,
                Address weights, Address tokens, Address stream) {
  check_shape(shape);
  const unsigned blocks = ceil_div<Index>(shape.tokens, kWarps);
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    launch_early("moe_gather", gather_kernel<T, decltype(count)::value>, blocks, kThreads, stream,
                 shape, width, as<const T>(buffer), as<const Index>(rows), as<const float>(weights),
                 as<T>(tokens));
  });
}

}  // namespace stepgraph
