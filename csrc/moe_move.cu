// Moves the tokens of a mixture of experts along a route that is already known: the combine is a
// gather, and its backward a scatter.
//
// Passes over the [tokens][width] matrix, for k = 2 and a buffer that is just large enough
//   gather:   reads 2, writes 1
//   scatter:  reads 3, writes 2; as a dispatch, which takes no dots, reads 1
//
// Launch: the gather takes a thread for 16 bytes. The scatter sums over a row, so it takes a warp a
// token.
#include <algorithm>

#include "moe_rows.cuh"

namespace stepgraph {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;

template <typename T, int N>
__global__ void __launch_bounds__(Gather<T, N>::kThreads) gather_kernel(Gather<T, N> gather) {
  await_earlier_kernels();
  gather.run(blockIdx.x);
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(Choices choices, Caching caching, const T* tokens, const Index* loads,
                   const T* other, T* buffer, float* dots) {
  const Routing shape = choices.shape;
  const Access<T, N> access(caching);
  const unsigned lane = threadIdx.x % 32, warp = blockIdx.x * kWarps + threadIdx.x / 32;
  const Cleaner cleaner(warp, gridDim.x * kWarps, shape.experts);
  const Index token = shape.tokens - 1 - warp;  // L2 may still hold what was read last
  await_earlier_kernels();
  const Index load = loads[cleaner.expert];
#pragma unroll 1
  for (int j = 0; j < shape.k && token >= 0; j += kChoices) {
    Choice some[kChoices];
    float sums[kChoices] = {};
#pragma unroll
    for (int c = 0; c < kChoices; ++c) some[c] = choices.of(token, j + c);
#pragma unroll 1
    for (Index column = lane * N; column < choices.width; column += 32 * N) {
      const Pack<T, N> own = access.read(tokens + token * choices.width + column);
      Pack<T, N> others[kChoices] = {};
#pragma unroll
      for (int c = 0; c < kChoices; ++c) {
        if (other && some[c].is_kept()) others[c] = access.read(other + some[c].start + column);
      }
#pragma unroll
      for (int c = 0; c < kChoices; ++c) {
        if (!some[c].is_kept()) continue;
        Pack<float, N> values = convert<float>(own);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[c] += values.at[i] * static_cast<float>(others[c].at[i]);
          values.at[i] *= some[c].weight;
        }
        access.write(buffer + some[c].start + column, convert<T>(values));
      }
    }
#pragma unroll
    for (int c = 0; c < kChoices; ++c) {
      if (!other || j + c >= shape.k) continue;
      const float dot = warp_sum(sums[c]);
      if (lane == 0) dots[token * shape.k + j + c] = dot;
    }
  }
  cleaner.clear<T, N>(shape, choices.width, load, buffer);
}

}  // namespace

void moe_scatter(Routing shape, Index width, Dtype dtype, Address tokens, Address rows,
                 Address load, Address weights, Address other, Address buffer, Address dots,
                 Address stream) {
  check_shape(shape);
  const Choices choices = {shape, width, as<const Index>(rows), as<const float>(weights)};
  const unsigned blocks = ceil_div<Index>(std::max<Index>(shape.tokens, shape.experts), kWarps);
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    launch_early("moe_scatter", scatter_kernel<T, decltype(count)::value>, blocks, kThreads, stream,
                 choices, caching_for(shape, width * sizeof(T)), as<const T>(tokens),
                 as<const Index>(load), as<const T>(other), as<T>(buffer), as<float>(dots));
  });
}

void moe_gather(Routing shape, Index width, Dtype dtype, Address buffer, Address rows,
                Address weights, Address tokens, Address stream) {
  check_shape(shape);
  const Choices choices = {shape, width, as<const Index>(rows), as<const float>(weights)};
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    constexpr int N = decltype(count)::value;
    Gather<T, N> gather(choices, buffer, tokens);
    gather.reading = Caching::keep;  // the combine's backward reads the buffer again
    launch_early("moe_gather", gather_kernel<T, N>, gather.blocks(), gather.kThreads, stream,
                 gather);
  });
}

}  // namespace stepgraph
