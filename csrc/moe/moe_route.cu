// Routes and dispatches the tokens of a mixture of experts, and takes the gradients of both.
//
// The route has little data and is bound by latency, so it runs in the shadow of the dispatch,
// which is bound by bandwidth. For k = 2 and a buffer that is just large enough, the forward reads
// the [tokens][width] matrix once and writes it twice; the backward reads two and writes one.
//
// Launch: the tokens are cut into kSpans spans. A choice's slot is the number of equal choices in
// earlier spans, plus its rank among those of its own.
//   choose:    a block a span picks the experts, and ranks and counts the choices
//   place:     a warp a token sums the counts before each choice, and copies the token to that row
//   backward:  the first blocks give the logits' gradient, and the others gather the tokens'
// The spans do not depend on the device, and so neither does the order of any sum.
#include <algorithm>

#include "moe/moe_logits.cuh"
#include "moe/moe_rows.cuh"

namespace stepgraph {
namespace {

constexpr int kSpans = 128;
constexpr int kTile = 128, kChooseThreads = kTile * kTeam;  // tokens of a span that go at once
constexpr int kPlaceThreads = 128, kPlaceWarps = kPlaceThreads / 32;
constexpr int kDepth = 4;  // loads of its token that a lane of `place` has in flight

// What `choose` leaves for `place`.
struct Spans {
  unsigned length;  // a multiple of kTile
  float* masses;    // [experts][kSpans]: the sums of the probabilities
  int* counts;      // [experts][k][kSpans]: of the choices, in the order that slots are given out
  int* ranks;       // [tokens][k]
};

// Ranks the tile's choices of one expert after the `count` of earlier tiles. Returns the new count.
__device__ int rank_choices(const int* picks, int expert, int count, int* ranks, int k) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int first = 0; first < kTile; first += 32) {
    const bool wants = picks[first + lane] == expert;
    const unsigned wanting = __ballot_sync(kWholeWarp, wants);
    if (wants) ranks[(first + lane) * k] = count + __popc(wanting & ((1u << lane) - 1));
    count += __popc(wanting);
  }
  return count;
}

__global__ void __launch_bounds__(kChooseThreads, 2)
    choose_kernel(Routing shape, Route route, Spans spans) {
  __shared__ int picks[kTile];
  __shared__ Softmax softmaxes[kTile];
  const int team = threadIdx.x / kTeam, lane = threadIdx.x % 32;
  const bool leads = threadIdx.x % kTeam == 0;
  const float* all_logits = as<const float>(route.logits);
  await_earlier_kernels();

#pragma unroll 1
  for (unsigned done = 0; done < spans.length; done += kTile) {
    // A team without a token repeats the last one, since shuffles take the whole warp.
    const Index first = blockIdx.x * spans.length + done;
    const Index token = min(first + team, shape.tokens - 1);
    const bool is_present = token == first + team;
    const Logits logits(all_logits + token * shape.experts, shape.experts);
    const Softmax softmax = logits.softmax();
    Pick pick = {INFINITY, 0};
#pragma unroll 1
    for (int j = 0; j < shape.k; ++j) {
      pick = logits.best_after(pick);
      __syncthreads();
      if (leads) picks[team] = is_present ? pick.expert : -1, softmaxes[team] = softmax;
      __syncthreads();
      if (leads && is_present) {
        const float logit = all_logits[token * shape.experts + pick.expert];
        as<int>(route.chosen)[token * shape.k + j] = pick.expert;
        as<float>(route.weights)[token * shape.k + j] = softmax(logit);
      }
#pragma unroll 1
      for (Index e = threadIdx.x / 32; e < shape.experts; e += kChooseThreads / 32) {
        int* count = spans.counts + (e * shape.k + j) * kSpans + blockIdx.x;
        const int before = done ? *count : 0;
        const int after =
            rank_choices(picks, e, before, spans.ranks + first * shape.k + j, shape.k);
        __syncwarp();
        if (lane == 0) *count = after;
      }
    }
#pragma unroll 1
    for (Index e = threadIdx.x / 32; e < shape.experts; e += kChooseThreads / 32) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kTile / 32; ++i) {
        const int t = 32 * i + lane;
        const float logit = all_logits[min(first + t, shape.tokens - 1) * shape.experts + e];
        sum += first + t < shape.tokens ? softmaxes[t](logit) : 0;
      }
      sum = warp_sum(sum);
      float* mass = spans.masses + e * kSpans + blockIdx.x;
      if (lane == 0) *mass = done ? *mass + sum : sum;
    }
  }
}

// The sum of values[0] to values[count - 1], by kLanes lanes. The table is padded to whole packs.
template <int kLanes, typename T>
__device__ T sum_of_first(const T* values, Index count) {
  T sum = 0;
#pragma unroll 2
  for (Index first = threadIdx.x % kLanes * 4; first < count; first += kLanes * 4) {
    const Pack<T, 4> pack = load_raw<4>(values + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += first + i < count ? pack.at[i] : 0;
  }
  return sum_over<kLanes>(sum);
}

// What the route gives besides its tables.
struct Summary {
  int counted;
  Index* load;
  float* aux;
};

__device__ void sum_up(Routing shape, Route route, Spans spans, Summary summary) {
  constexpr int kLanes = 8;  // an expert
  float loss = 0;
#pragma unroll 1
  for (Index first = 0; first < shape.experts; first += kPlaceThreads / kLanes) {
    const Index own = first + threadIdx.x / kLanes, e = min(own, Index{shape.experts - 1});
    const int* counts = spans.counts + e * shape.k * kSpans;
    const int load = sum_of_first<kLanes>(counts, Index{shape.k} * kSpans);
    const int in_loss = sum_of_first<kLanes>(counts, Index{summary.counted} * kSpans);
    const float mass = sum_of_first<kLanes>(spans.masses + e * kSpans, kSpans);
    const float tokens = shape.tokens;
    const float slope = in_loss / tokens * shape.experts / summary.counted / tokens;
    if (e == own && threadIdx.x % kLanes == 0) {
      summary.load[e] = load, as<float>(route.slopes)[e] = slope, loss += slope * mass;
    }
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) *summary.aux = loss;
}

// Replaces a token's weights by a softmax over its choices, or over those that were kept. Each
// lane reads only the rows that it wrote.
__device__ void renormalize(Routing shape, Route route, Index token) {
  const float* logits = as<const float>(route.logits) + token * shape.experts;
  const int* chosen = as<const int>(route.chosen) + token * shape.k;
  const Index* rows = as<const Index>(route.rows) + token * shape.k;
  auto is_out = [&](int j) { return route.renormalize == Renormalize::after && rows[j] < 0; };
  auto for_each = [&](auto body) {
#pragma unroll 1
    for (int j = threadIdx.x % 32; j < shape.k; j += 32) {
      body(j, is_out(j) ? -FLT_MAX : logits[chosen[j]]);
    }
  };
  float top = -INFINITY, sum = 0;
  for_each([&](int, float logit) { top = fmaxf(top, logit); });
  top = max_over<32>(top);
  for_each([&](int, float logit) { sum += expf(logit - top); });
  const Softmax softmax = {top, 1 / warp_sum(sum)};
  for_each([&](int j, float logit) {
    as<float>(route.weights)[token * shape.k + j] = is_out(j) ? 0 : softmax(logit);
  });
}

// A lane's share of a row from `first` on: kDepth packs, a warp's width apart.
template <typename T, int N>
struct Stretch {
  static constexpr int kStep = 32 * N, kLength = kDepth * kStep;
  Pack<T, N> at[kDepth] = {};

  __device__ void read(Access<T, N> access, const T* row, Index first, Index width) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (first + d * kStep < width) at[d] = access.read(row + first + d * kStep);
    }
  }

  __device__ void write(Access<T, N> access, T* row, Index first, Index width) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (first + d * kStep < width) access.write(row + first + d * kStep, at[d]);
    }
  }
};

// The first block sums up. The others read their tokens before they wait: `choose` does not write
// those, and admits this kernel only when all earlier ones have ended.
template <typename T, int N>
__global__ void __launch_bounds__(kPlaceThreads, 8)
    place_kernel(Routing shape, Route route, Spans spans, Summary summary, Index width,
                 Caching caching, unsigned ahead, const T* tokens, T* buffer) {
  if (blockIdx.x == 0) return await_earlier_kernels(), sum_up(shape, route, spans, summary);
  const Access<T, N> access(caching);
  const unsigned lane = threadIdx.x % 32, warp = (blockIdx.x - 1) * kPlaceWarps + threadIdx.x / 32;
  const Index token = warp;
  Stretch<T, N> part;
  if (token < shape.tokens) part.read(access, tokens + token * width, lane * N, width);
  if (warp < ahead && token + ahead < shape.tokens) {
    constexpr int kSector = 32 / sizeof(T);
    for (Index column = lane * kSector; column < width; column += 32 * kSector) {
      prefetch(tokens + (token + ahead) * width + column);
    }
  }
  const Cleaner cleaner(warp, (gridDim.x - 1) * kPlaceWarps, shape.experts);
  const Index span = warp / spans.length, queue = Index{shape.k} * kSpans;
  await_earlier_kernels();

  if (token < shape.tokens) {
#pragma unroll 1
    for (int j = 0; j < shape.k; ++j) {
      const Index choice = token * shape.k + j, e = as<const int>(route.chosen)[choice];
      const int rank = spans.ranks[choice];
      const int slot = rank + sum_of_first<32>(spans.counts + e * queue, Index{j} * kSpans + span);
      const Index row = slot < shape.capacity ? e * shape.capacity + slot : -1;
      if (lane == j % 32) as<Index>(route.rows)[choice] = row;
#pragma unroll 1
      for (Index first = lane * N; first < width; first += part.kLength) {
        const bool is_held = first < part.kLength && (j == 0 || width <= part.kLength);
        if (!is_held) part.read(access, tokens + token * width, first, width);
        if (row >= 0) part.write(access, buffer + row * width, first, width);
      }
    }
    if (route.renormalize != Renormalize::none) renormalize(shape, route, token);
  }
  if (!cleaner.has_work) return;
  const int load = sum_of_first<32>(spans.counts + cleaner.expert * queue, queue);
  cleaner.clear<T, N>(shape, width, load, buffer);
}

struct Cotangents {
  const float *weights, *aux;
  float* logits;
};

__device__ void differentiate(Routing shape, Route route, Cotangents d, Index team) {
  const Index token = min(team, shape.tokens - 1);
  const Logits logits(as<const float>(route.logits) + token * shape.experts, shape.experts);
  const float* weights = as<const float>(route.weights) + token * shape.k;
  const float *dweights = d.weights + token * shape.k, *slopes = as<const float>(route.slopes);
  const int* chosen = as<const int>(route.chosen) + token * shape.k;
  const float daux = *d.aux;
  float mean_dweight = 0, mean_slope = 0;
#pragma unroll 1
  for (int j = 0; j < shape.k; ++j) mean_dweight += weights[j] * dweights[j];
  const Softmax softmax = logits.softmax();
  logits.for_each([&](int e, float logit) { mean_slope += softmax(logit) * slopes[e]; });
  mean_slope = sum_over<kTeam>(mean_slope);
  if (team != token) return;
  const float over_all = route.renormalize == Renormalize::none ? mean_dweight : 0;
  logits.for_each([&](int e, float logit) {
    float gradient = softmax(logit) * (daux * (slopes[e] - mean_slope) - over_all);
#pragma unroll 1
    for (int j = 0; j < shape.k; ++j) {
      if (chosen[j] == e) gradient += weights[j] * (dweights[j] - (mean_dweight - over_all));
    }
    d.logits[token * shape.experts + e] = gradient;
  });
}

template <typename T, int N>
__global__ void __launch_bounds__(Gather<T, N>::kThreads)
    backward_kernel(Route route, Cotangents d, unsigned route_blocks, Gather<T, N> gather) {
  if (blockIdx.x >= route_blocks) return gather.run(blockIdx.x - route_blocks);
  await_earlier_kernels();
  const Index team = (Index{blockIdx.x} * gather.kThreads + threadIdx.x) / kTeam;
  differentiate(gather.choices.shape, route, d, team);
}

}  // namespace

Index moe_route_scratch(Routing shape) {
  return Index{shape.experts} * (shape.k + Index{1}) * kSpans + shape.tokens * shape.k;
}

void moe_route(Routing shape, Route route, int counted, Index width, Dtype dtype, Address tokens,
               Address buffer, Address load, Address aux, Address scratch, Address stream) {
  check_shape(shape, width);
  Spans spans;
  spans.length = ceil_div<Index>(shape.tokens, kSpans * kTile) * kTile;
  spans.masses = as<float>(scratch);
  spans.counts = as<int>(scratch) + Index{shape.experts} * kSpans;
  spans.ranks = spans.counts + Index{shape.experts} * shape.k * kSpans;
  const Summary summary = {counted, as<Index>(load), as<float>(aux)};
  const unsigned blocks =
      ceil_div<Index>(std::max<Index>(shape.tokens, shape.experts), kPlaceWarps);
  launch_early("moe_route", choose_kernel, kSpans, kChooseThreads, stream, shape, route, spans);
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    launch_early("moe_route", place_kernel<T, decltype(count)::value>, 1 + blocks, kPlaceThreads,
                 stream, shape, route, spans, summary, width, caching_for(shape, width * sizeof(T)),
                 tokens_ahead(width * sizeof(T)), as<const T>(tokens), as<T>(buffer));
  });
}

void moe_route_backward(Routing shape, Route route, Index width, Dtype dtype, Address dweights,
                        Address daux, Address dbuffer, Address dlogits, Address dtokens,
                        Address stream) {
  check_shape(shape, width);
  const Cotangents d = {as<const float>(dweights), as<const float>(daux), as<float>(dlogits)};
  dispatch_packs(dtype, width, [&](auto zero, auto count) {
    using T = decltype(zero);
    constexpr int N = decltype(count)::value;
    Gather<T, N> gather({shape, int(width), as<const Index>(route.rows), nullptr}, dbuffer,
                        dtokens);
    const unsigned route_blocks = ceil_div<Index>(shape.tokens, gather.kThreads / kTeam);
    launch_early("moe_route_backward", backward_kernel<T, N>, route_blocks + gather.blocks(),
                 gather.kThreads, stream, route, d, route_blocks, gather);
  });
}

}  // namespace stepgraph
