// Routing for a mixture of experts.
//
// Passes over the [tokens][width] matrix, for k = 2 and a buffer that is just large enough
//   scatter as the dispatch:            reads 1, writes 2
//   gather as the combine:              reads 2, writes 1
//   scatter as the combine's backward:  reads 3, writes 2
//   gather as the dispatch's backward:  reads 2, writes 1
//
// Launch: the route takes a thread a token, and the moves a warp a token. A choice's slot is its
// rank within its block of tokens plus a prefix sum of the blocks' counts, so the route is three
// small kernels: choose, scan and place.
#include <cfloat>
#include <climits>

#include "common.cuh"
#include "moe.h"

namespace stepgraph {
namespace {

using Index = std::int64_t;

constexpr int kScanThreads = 1024, kMoveThreads = 256, kMoveWarps = kMoveThreads / 32;
constexpr int kDepth = 4;  // loads that a lane has in flight

struct Softmax {
  float top, scale;
  __device__ float operator()(float logit) const { return expf(logit - top) * scale; }
};

template <typename Logit>
__device__ Softmax softmax_of(int count, Logit logit) {
  float top = -INFINITY, sum = 0;
  for (int i = 0; i < count; ++i) top = fmaxf(top, logit(i));
  for (int i = 0; i < count; ++i) sum += expf(logit(i) - top);
  return {top, 1 / sum};
}

// As torch.nan_to_num, so that even a token that has overflowed picks k different experts.
__device__ float score_of(float logit) {
  return logit != logit ? 0 : fminf(fmaxf(logit, -FLT_MAX), FLT_MAX);
}

// The best expert that comes after `previous`, by falling score and then by rising number.
__device__ int next_best(const float* logits, int experts, int previous) {
  const float limit = previous < 0 ? INFINITY : score_of(logits[previous]);
  float best_score = -INFINITY;
  int best = 0;
  for (int e = 0; e < experts; ++e) {
    const float score = score_of(logits[e]);
    const bool is_free = score < limit || (score == limit && e > previous);
    if (is_free && score > best_score) best = e, best_score = score;
  }
  return best;
}

// counts is [experts][k][blocks], the order in which slots are given out. masses, the sums of the
// probabilities, is [experts][blocks]. `ranks` gets each choice's place among its block's equals.
__global__ void __launch_bounds__(kRouteBlock)
    choose_kernel(Routing shape, Route route, Index* ranks, int* counts, float* masses) {
  __shared__ int picks[kRouteBlock];
  __shared__ Softmax softmaxes[kRouteBlock];
  const int own = threadIdx.x, lane = own % 32;
  const Index first = static_cast<Index>(blockIdx.x) * kRouteBlock, token = first + own;
  const int present = shape.tokens - first < kRouteBlock ? shape.tokens - first : kRouteBlock;
  const float* block = as<const float>(route.logits) + first * shape.experts;
  const float* logits = block + static_cast<Index>(own) * shape.experts;
  if (own < present) softmaxes[own] = softmax_of(shape.experts, [&](int e) { return logits[e]; });

  int pick = -1;
  for (int j = 0; j < shape.k; ++j) {
    if (own < present) pick = next_best(logits, shape.experts, pick);
    __syncthreads();
    picks[own] = pick;
    __syncthreads();
    if (own < present) {
      int rank = 0;
#pragma unroll 8
      for (int t = 0; t < own; ++t) rank += picks[t] == pick;
      as<int>(route.chosen)[token * shape.k + j] = pick;
      ranks[token * shape.k + j] = rank;
    }
    for (Index e = own / 32; e < shape.experts; e += kRouteBlock / 32) {
      int count = 0;
#pragma unroll
      for (int t = 0; t < kRouteBlock; t += 32) count += picks[t + lane] == e;
      count = warp_sum(count);
      if (lane == 0) counts[(e * shape.k + j) * gridDim.x + blockIdx.x] = count;
    }
  }
  for (Index e = own / 32; e < shape.experts; e += kRouteBlock / 32) {
    float mass = 0;
    for (Index t = lane; t < present; t += 32) mass += softmaxes[t](block[t * shape.experts + e]);
    mass = warp_sum(mass);
    if (lane == 0) masses[e * gridDim.x + blockIdx.x] = mass;
  }
}

// The sum of `value` over the lanes before this one.
__device__ int warp_prefix(int value) {
  int before = 0;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int other = __shfl_xor_sync(0xffffffffu, value, step);
    if (threadIdx.x & step) before += other;
    value += other;
  }
  return before;
}

// One block, with a warp an expert and a run of counts a lane. Turns counts into first slots.
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(Routing shape, Index blocks, int counted, int* counts, const float* masses,
                Index* load, float* slopes, float* aux) {
  const int lane = threadIdx.x % 32;
  const Index length = shape.k * blocks, run = ceil_div<Index>(length, 32);
  const Index begin = lane * run, end = begin + run < length ? begin + run : length;
  float loss = 0;
  for (Index e = threadIdx.x / 32; e < shape.experts; e += kScanThreads / 32) {
    int* own = counts + e * length;
    int sum = 0, in_loss = 0;
    float mass = 0;
    for (Index i = begin; i < end; ++i) sum += own[i], in_loss += i < counted * blocks ? own[i] : 0;
    for (Index b = lane; b < blocks; b += 32) mass += masses[e * blocks + b];
    int slot = warp_prefix(sum);
    for (Index i = begin; i < end; ++i) {
      const int count = own[i];
      own[i] = slot;
      slot += count;
    }
    sum = warp_sum(sum), in_loss = warp_sum(in_loss), mass = warp_sum(mass);
    if (lane == 0) {
      const float tokens = shape.tokens;
      const float slope = in_loss / tokens * shape.experts / counted / tokens;
      load[e] = sum, slopes[e] = slope, loss += slope * mass;
    }
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) *aux = loss;
}

__global__ void __launch_bounds__(kRouteBlock)
    place_kernel(Routing shape, Route route, const int* first_slots, Index* all_rows) {
  const Index token = static_cast<Index>(blockIdx.x) * kRouteBlock + threadIdx.x;
  if (token >= shape.tokens) return;
  const float* logits = as<const float>(route.logits) + token * shape.experts;
  const int* chosen = as<const int>(route.chosen) + token * shape.k;
  Index* rows = all_rows + token * shape.k;
  for (int j = 0; j < shape.k; ++j) {
    const Index e = chosen[j];
    const Index slot = rows[j] + first_slots[(e * shape.k + j) * gridDim.x + blockIdx.x];
    rows[j] = slot < shape.capacity ? e * shape.capacity + slot : -1;
  }
  auto is_out = [&](int j) { return route.renormalize == Renormalize::after && rows[j] < 0; };
  auto picked = [&](int j) { return is_out(j) ? -FLT_MAX : logits[chosen[j]]; };
  const Softmax softmax = route.renormalize == Renormalize::none
                              ? softmax_of(shape.experts, [&](int e) { return logits[e]; })
                              : softmax_of(shape.k, picked);
  for (int j = 0; j < shape.k; ++j) {
    as<float>(route.weights)[token * shape.k + j] = is_out(j) ? 0 : softmax(picked(j));
  }
}

__global__ void __launch_bounds__(kRouteBlock)
    route_backward_kernel(Routing shape, Route route, const float* __restrict__ all_dweights,
                          const float* __restrict__ daux, float* __restrict__ dlogits) {
  const Index token = static_cast<Index>(blockIdx.x) * kRouteBlock + threadIdx.x;
  if (token >= shape.tokens) return;
  const float* logits = as<const float>(route.logits) + token * shape.experts;
  const float* weights = as<const float>(route.weights) + token * shape.k;
  const float *dweights = all_dweights + token * shape.k, *slopes = as<const float>(route.slopes);
  const int* chosen = as<const int>(route.chosen) + token * shape.k;
  const Softmax softmax = softmax_of(shape.experts, [&](int e) { return logits[e]; });
  float mean_dweight = 0, mean_slope = 0;
  for (int j = 0; j < shape.k; ++j) mean_dweight += weights[j] * dweights[j];
  for (int e = 0; e < shape.experts; ++e) mean_slope += softmax(logits[e]) * slopes[e];
  const float over_all = route.renormalize == Renormalize::none ? mean_dweight : 0;
  for (int e = 0; e < shape.experts; ++e) {
    float gradient = softmax(logits[e]) * (*daux * (slopes[e] - mean_slope) - over_all);
    for (int j = 0; j < shape.k; ++j) {
      if (chosen[j] == e) gradient += weights[j] * (dweights[j] - (mean_dweight - over_all));
    }
    dlogits[token * shape.experts + e] = gradient;
  }
}

// A program may come from a file, so a row outside the buffer counts as dropped.
__device__ bool is_kept(Index row, Routing shape) {
  return row >= 0 && row < shape.experts * shape.capacity;
}

// A lane's share of a row from `first` on: kDepth packs, a warp's width apart.
template <typename T, int N>
struct Stretch {
  static constexpr int kStep = 32 * N, kLength = kDepth * kStep;
  Pack<T, N> at[kDepth];

  __device__ Stretch(const T* row, Index first, Index width) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      at[d] = Pack<T, N>{};
      if (first + d * kStep < width) at[d] = load_raw<N>(row + first + d * kStep);
    }
  }
};

// The first warps take a token each, and the others a row of the buffer, which they clear if no
// token comes to it.
template <typename T, int N, bool kDots>
__global__ void __launch_bounds__(kMoveThreads)
    scatter_kernel(Routing shape, Index width, const T* __restrict__ tokens,
                   const Index* __restrict__ rows, const Index* __restrict__ loads,
                   const float* __restrict__ weights, const T* __restrict__ other,
                   T* __restrict__ buffer, float* __restrict__ dots) {
  using Part = Stretch<T, N>;
  const int lane = threadIdx.x % 32;
  const Index token = static_cast<Index>(blockIdx.x) * kMoveWarps + threadIdx.x / 32;
  if (token >= shape.tokens) {
    const Index row = token - shape.tokens;
    if (!is_kept(row, shape) || row % shape.capacity < loads[row / shape.capacity]) return;
    for (Index column = lane * N; column < width; column += Part::kStep) {
      store(buffer + row * width + column, Pack<float, N>{});
    }
    return;
  }
  for (Index choice = token * shape.k; choice < (token + 1) * shape.k; ++choice) {
    const Index row = rows[choice], end = is_kept(row, shape) ? width : 0;
    const float weight = weights ? weights[choice] : 1;
    float dot = 0;
    for (Index first = lane * N; first < end; first += Part::kLength) {
      const Part own(tokens + token * width, first, width);
      const Part others(kDots ? other + row * width : nullptr, first, kDots ? width : 0);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (first + d * Part::kStep >= width) break;
        Pack<float, N> values = convert<float>(own.at[d]);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (kDots) dot += values.at[i] * static_cast<float>(others.at[d].at[i]);
          values.at[i] *= weight;
        }
        store(buffer + row * width + first + d * Part::kStep, values);
      }
    }
    if (kDots) {
      dot = warp_sum(dot);
      if (lane == 0) dots[choice] = dot;
    }
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kMoveThreads)
    gather_kernel(Routing shape, Index width, const T* __restrict__ buffer,
                  const Index* __restrict__ rows, const float* __restrict__ weights,
                  T* __restrict__ tokens) {
  using Part = Stretch<T, N>;
  const Index token = static_cast<Index>(blockIdx.x) * kMoveWarps + threadIdx.x / 32;
  if (token >= shape.tokens) return;
  for (Index first = threadIdx.x % 32 * N; first < width; first += Part::kLength) {
    Pack<float, N> sums[kDepth] = {};
    for (Index choice = token * shape.k; choice < (token + 1) * shape.k; ++choice) {
      const Index row = rows[choice];
      if (!is_kept(row, shape)) continue;
      const float weight = weights ? weights[choice] : 1;
      const Part part(buffer + row * width, first, width);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
#pragma unroll
        for (int i = 0; i < N; ++i) sums[d].at[i] += weight * static_cast<float>(part.at[d].at[i]);
      }
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const Index column = first + d * Part::kStep;
      if (column < width) store(tokens + token * width + column, sums[d]);
    }
  }
}

void check_shape(Routing shape) {
  const bool is_valid = shape.tokens > 0 && shape.k > 0 && shape.k <= shape.experts &&
                        shape.capacity > 0 && shape.tokens <= INT_MAX / shape.k &&
                        shape.capacity <= INT_MAX / shape.experts;
  if (!is_valid) throw std::invalid_argument("moe: the tokens, experts, k or capacity do not fit");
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

template <typename T, int N, bool kDots>
void launch_scatter(Routing shape, Index width, Address tokens, Address rows, Address load,
                    Address weights, Address other, Address buffer, Address dots, Address stream) {
  const unsigned blocks =
      ceil_div<Index>(shape.tokens + shape.experts * shape.capacity, kMoveWarps);
  scatter_kernel<T, N, kDots><<<blocks, kMoveThreads, 0, as_stream(stream)>>>(
      shape, width, as<const T>(tokens), as<const Index>(rows), as<const Index>(load),
      as<const float>(weights), as<const T>(other), as<T>(buffer), as<float>(dots));
}

}  // namespace

void moe_route(Routing shape, Route route, int counted, Address rows, Address load, Address aux,
               Address scratch, Address stream) {
  check_shape(shape);
  const unsigned blocks = ceil_div<Index>(shape.tokens, kRouteBlock);
  float* masses = as<float>(scratch);
  int* counts = as<int>(scratch) + static_cast<Index>(shape.experts) * blocks;
  choose_kernel<<<blocks, kRouteBlock, 0, as_stream(stream)>>>(shape, route, as<Index>(rows),
                                                               counts, masses);
  scan_kernel<<<1, kScanThreads, 0, as_stream(stream)>>>(shape, blocks, counted, counts, masses,
                                                         as<Index>(load), as<float>(route.slopes),
                                                         as<float>(aux));
  place_kernel<<<blocks, kRouteBlock, 0, as_stream(stream)>>>(shape, route, counts,
                                                              as<Index>(rows));
  check_launch("moe_route");
}

void moe_route_backward(Routing shape, Route route, Address dweights, Address daux, Address dlogits,
                        Address stream) {
  check_shape(shape);
  const unsigned blocks = ceil_div<Index>(shape.tokens, kRouteBlock);
  route_backward_kernel<<<blocks, kRouteBlock, 0, as_stream(stream)>>>(
      shape, route, as<const float>(dweights), as<const float>(daux), as<float>(dlogits));
  check_launch("moe_route_backward");
}

void moe_scatter(Routing shape, Index width, Dtype dtype, Address tokens, Address rows,
                 Address load, Address weights, Address other, Address buffer, Address dots,
                 Address stream) {
  check_shape(shape);
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    constexpr int N = decltype(count)::value;
    const auto launch = other ? &launch_scatter<T, N, true> : &launch_scatter<T, N, false>;
    launch(shape, width, tokens, rows, load, weights, other, buffer, dots, stream);
  });
  check_launch("moe_scatter");
}

void moe_gather(Routing shape, Index width, Dtype dtype, Address buffer, Address rows,
                Address weights, Address tokens, Address stream) {
  check_shape(shape);
  const unsigned blocks = ceil_div<Index>(shape.tokens, kMoveWarps);
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    constexpr int N = decltype(count)::value;
    gather_kernel<T, N><<<blocks, kMoveThreads, 0, as_stream(stream)>>>(
        shape, width, as<const T>(buffer), as<const Index>(rows), as<const float>(weights),
        as<T>(tokens));
  });
  check_launch("moe_gather");
}

}  // namespace stepgraph
