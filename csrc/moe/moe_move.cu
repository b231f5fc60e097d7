// Moves the tokens of a mixture of experts along a route that is already known: the combine is a
// gather, and its backward a scatter.
//
// Passes over the [tokens][width] matrix, for k = 2 and a buffer that is just large enough
//   gather:   reads 2, writes 1
//   scatter:  reads 3, writes 2; as a dispatch, which takes no dots, reads 1
//
// Launch: a team of threads takes a token, at best with two packs of 16 bytes for each thread.
#include <algorithm>

#include "moe/moe_rows.cuh"

namespace stepgraph {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;

template <typename T, int N>
__global__ void __launch_bounds__(Gather<T, N>::kThreads) gather_kernel(Gather<T, N> gather) {
  gather.run(blockIdx.x);
}

// A team is made of whole warps.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(Choices choices, Team<N> team, Caching caching, const T* tokens,
                   const Index* loads, const T* other, T* buffer, float* dots) {
  __shared__ float of_warp[2][kWarps][kChoices];  // rounds alternate, so one barrier is enough
  const Routing shape = choices.shape;
  const Access<T, N> access(caching), again(Caching::keep);
  const int lane = team.lane(), step = team.step(), width = choices.width;
  // From the end, because L2 may still hold what the gather read last.
  const int token = shape.tokens - 1 - team.number(blockIdx.x, kThreads);
  await_earlier_kernels();
#pragma unroll 1
  for (int j = 0; j < shape.k; j += kChoices) {
    float sums[kChoices] = {};
#pragma unroll 1
    for (int column = lane * N; column < width && token >= 0; column += kPacks * step) {
      Pack<T, N> own[kPacks] = {};
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const T* source = tokens + Index{token} * width + column + p * step;
        if (column + p * step < width) own[p] = access.read(source);
      }
      const ChosenRows<T, N> rows(choices, token, j, again, other, column, step);
      for_packs_and_choices([&](int p, int c) {
        if (!rows.choices[c].is_kept() || column + p * step >= width) return;
        Pack<float, N> values = convert<float>(own[p]);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[c] += values.at[i] * static_cast<float>(rows.packs[p][c].at[i]);
          values.at[i] *= rows.choices[c].weight;
        }
        access.write(buffer + rows.choices[c].start + column + p * step, convert<T>(values));
      });
    }
    if (!other) continue;
    auto* parts = of_warp[j / kChoices % 2] + threadIdx.x / 32;
#pragma unroll
    for (int c = 0; c < kChoices; ++c) {
      const float part = warp_sum(sums[c]);
      if (threadIdx.x % 32 == 0) parts[0][c] = part;
    }
    __syncthreads();
    if (token < 0 || lane >= min(kChoices, shape.k - j)) continue;
    float dot = 0;
    for (int warp = 0; warp < step / N / 32; ++warp) dot += parts[warp][lane];
    dots[token * shape.k + j + lane] = dot;
  }
  const Cleaner cleaner(blockIdx.x * kWarps + threadIdx.x / 32, gridDim.x * kWarps, shape.experts);
  if (cleaner.has_work) cleaner.clear<T, N>(shape, width, loads[cleaner.expert], buffer);
}

}  // namespace

void moe_scatter(Routing shape, Index width, Dtype dtype, Address tokens, Address rows,
                 Address load, Address weights, Address other, Address buffer, Address dots,
                 Address stream) {
  check_shape(shape, width);
  const Choices choices = {shape, int(width), as<const Index>(rows), as<const float>(weights)};
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    constexpr int N = decltype(count)::value;
    const Team<N> team(width, 5, kThreads);
    const unsigned blocks = team.blocks(std::max<Index>(shape.tokens, shape.experts), kThreads);
    launch_early("moe_scatter", scatter_kernel<T, N>, blocks, kThreads, stream, choices, team,
                 caching_for(shape, width * sizeof(T)), as<const T>(tokens), as<const Index>(load),
                 as<const T>(other), as<T>(buffer), as<float>(dots));
  });
}

void moe_gather(Routing shape, Index width, Dtype dtype, Address buffer, Address rows,
                Address weights, Address tokens, Address stream) {
  check_shape(shape, width);
  const Choices choices = {shape, int(width), as<const Index>(rows), as<const float>(weights)};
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
