// The route of a mixture of experts: each token's choices, their rows and weights, and the
// auxiliary loss. The data is small, so latency is the limit.
//
// Launch: the tokens are cut into at most kMostSpans spans, with a block each. A choice's slot is
// the number of equal choices before it, so the route takes two kernels:
//   choose:  a team of lanes picks a token's experts; then a warp counts an expert's choices
//   place:   a warp sums an expert's counts in earlier spans, and numbers its choices in this one
// The spans do not depend on the device, and so neither does the order of any sum.
#include <cfloat>

#include "moe.cuh"

namespace stepgraph {
namespace {

constexpr int kMostSpans = 128;
constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kTeam = 4;  // lanes that share a token's experts
constexpr unsigned kWholeWarp = 0xffffffffu;

struct alignas(8) Softmax {
  float top, scale;
  __device__ float operator()(float logit) const { return expf(logit - top) * scale; }
};

// What `choose` leaves for `place`.
struct Spans {
  int count, length;
  Softmax* softmaxes;  // [tokens]
  float* masses;       // [experts][kMostSpans]: the sums of the probabilities
  int* choices;        // [experts][k][kMostSpans]: how many, in the order that slots are given out

  __device__ Index begin() const { return static_cast<Index>(blockIdx.x) * length; }
  __device__ int own_length(Routing shape) const {
    return min(shape.tokens - begin(), Index{length});
  }
};

template <typename T>
__device__ T of_teammate(T value, int step) {
  return __shfl_xor_sync(kWholeWarp, value, step);
}

__device__ float team_sum(float value) {
#pragma unroll
  for (int step = 1; step < kTeam; step *= 2) value += of_teammate(value, step);
  return value;
}

__device__ Softmax team_softmax(const float* logits, int experts) {
  float top = -INFINITY, sum = 0;
  for (int e = threadIdx.x % kTeam; e < experts; e += kTeam) top = fmaxf(top, logits[e]);
#pragma unroll
  for (int step = 1; step < kTeam; step *= 2) top = fmaxf(top, of_teammate(top, step));
  for (int e = threadIdx.x % kTeam; e < experts; e += kTeam) sum += expf(logits[e] - top);
  return {top, 1 / team_sum(sum)};
}

struct Pick {
  float score;
  int expert;
  __device__ bool beats(Pick other) const {
    return score > other.score || (score == other.score && expert < other.expert);
  }
};

// As torch.nan_to_num, so that even a token that has overflowed picks k different experts.
__device__ float score_of(float logit) {
  return logit != logit ? 0 : fminf(fmaxf(logit, -FLT_MAX), FLT_MAX);
}

__device__ Pick team_pick_after(Pick previous, const float* logits, int experts) {
  Pick best = {-INFINITY, 0};
  for (int e = threadIdx.x % kTeam; e < experts; e += kTeam) {
    const Pick pick = {score_of(logits[e]), e};
    if (previous.beats(pick) && pick.beats(best)) best = pick;
  }
#pragma unroll
  for (int step = 1; step < kTeam; step *= 2) {
    const Pick pick = {of_teammate(best.score, step), of_teammate(best.expert, step)};
    if (pick.beats(best)) best = pick;
  }
  return best;
}

__global__ void __launch_bounds__(kThreads) choose_kernel(Routing shape, Route route, Spans spans) {
  await_earlier_kernels();
  const int length = spans.own_length(shape), lane = threadIdx.x % 32;
  const float* logits = as<const float>(route.logits) + spans.begin() * shape.experts;
  float* weights = as<float>(route.weights) + spans.begin() * shape.k;
  int* chosen = as<int>(route.chosen) + spans.begin() * shape.k;
  Softmax* softmaxes = spans.softmaxes + spans.begin();

  for (int team = threadIdx.x / kTeam; team < spans.length; team += kThreads / kTeam) {
    // A team without a token repeats the last one, since shuffles take the whole warp.
    const Index token = min(team, length - 1);
    const bool writes = team < length && threadIdx.x % kTeam == 0;
    const float* own = logits + token * shape.experts;
    const Softmax softmax = team_softmax(own, shape.experts);
    if (writes) softmaxes[token] = softmax;
    Pick pick = {INFINITY, 0};
    for (int j = 0; j < shape.k; ++j) {
      pick = team_pick_after(pick, own, shape.experts);
      if (!writes) continue;
      chosen[token * shape.k + j] = pick.expert;
      weights[token * shape.k + j] = softmax(own[pick.expert]);
    }
  }
  __syncthreads();

  for (Index e = threadIdx.x / 32; e < shape.experts; e += kWarps) {
    float mass = 0;
#pragma unroll 4
    for (int t = lane; t < length; t += 32)
      mass += softmaxes[t](logits[Index{t} * shape.experts + e]);
    mass = warp_sum(mass);
    if (lane == 0) spans.masses[e * kMostSpans + blockIdx.x] = mass;
    for (int j = 0; j < shape.k; ++j) {
      int count = 0;
#pragma unroll 4
      for (int t = lane; t < length; t += 32) count += chosen[t * shape.k + j] == e;
      count = warp_sum(count);
      if (lane == 0) spans.choices[(e * shape.k + j) * kMostSpans + blockIdx.x] = count;
    }
  }
}

// The sum of a value for each of the first `count` spans, in every lane.
template <typename T>
__device__ T sum_of_spans(const T* values, int count) {
  T sum = 0;
#pragma unroll
  for (int first = 0; first < kMostSpans; first += 32) {
    const int span = first + threadIdx.x % 32;
    sum += span < count ? values[span] : 0;
  }
  return warp_sum(sum);
}

__device__ void number_choices(Routing shape, Route route, Spans spans, Index* all_rows) {
  const int length = spans.own_length(shape), lane = threadIdx.x % 32;
  const int* chosen = as<const int>(route.chosen) + spans.begin() * shape.k;
  Index* rows = all_rows + spans.begin() * shape.k;
  for (Index e = threadIdx.x / 32; e < shape.experts; e += kWarps) {
    int taken = 0;  // by better choices, in all spans
    for (int j = 0; j < shape.k; ++j) {
      const int* counts = spans.choices + (e * shape.k + j) * kMostSpans;
      int next = taken + sum_of_spans(counts, blockIdx.x);
      taken += sum_of_spans(counts, spans.count);
      for (int t = lane; t < spans.length; t += 32) {
        const bool wants = t < length && chosen[t * shape.k + j] == e;
        const unsigned wanting = __ballot_sync(kWholeWarp, wants);
        const int slot = next + __popc(wanting & ((1u << lane) - 1));
        if (wants) rows[t * shape.k + j] = slot < shape.capacity ? e * shape.capacity + slot : -1;
        next += __popc(wanting);
      }
    }
  }
}

// Replaces a token's weights by a softmax over its choices, or over those that were kept.
__device__ void renormalize(Routing shape, Route route, Index token, const Index* rows) {
  const float* logits = as<const float>(route.logits) + token * shape.experts;
  const Index first = token * shape.k, end = first + shape.k;
  auto is_out = [&](Index c) { return route.renormalize == Renormalize::after && rows[c] < 0; };
  auto logit = [&](Index c) { return is_out(c) ? -FLT_MAX : logits[as<int>(route.chosen)[c]]; };
  float top = -INFINITY, sum = 0;
  for (Index c = first; c < end; ++c) top = fmaxf(top, logit(c));
  for (Index c = first; c < end; ++c) sum += expf(logit(c) - top);
  const Softmax softmax = {top, 1 / sum};
  for (Index c = first; c < end; ++c)
    as<float>(route.weights)[c] = is_out(c) ? 0 : softmax(logit(c));
}

__device__ void sum_up(Routing shape, Route route, Spans spans, int counted, Index* load,
                       float* aux) {
  float loss = 0;
  for (Index e = threadIdx.x / 32; e < shape.experts; e += kWarps) {
    const float mass = sum_of_spans(spans.masses + e * kMostSpans, spans.count);
    int all = 0, in_loss = 0;
    for (int j = 0; j < shape.k; ++j) {
      all += sum_of_spans(spans.choices + (e * shape.k + j) * kMostSpans, spans.count);
      if (j < counted) in_loss = all;
    }
    if (threadIdx.x % 32 == 0) {
      const float tokens = shape.tokens;
      const float slope = in_loss / tokens * shape.experts / counted / tokens;
      load[e] = all, as<float>(route.slopes)[e] = slope, loss += slope * mass;
    }
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) *aux = loss;
}

// One block more than there are spans gives the load and the loss.
__global__ void __launch_bounds__(kThreads)
    place_kernel(Routing shape, Route route, Spans spans, int counted, Index* rows, Index* load,
                 float* aux) {
  admit_next_kernel();  // the dispatch, which can fetch its tokens meanwhile
  await_earlier_kernels();
  if (blockIdx.x == spans.count) return sum_up(shape, route, spans, counted, load, aux);
  number_choices(shape, route, spans, rows);
  if (route.renormalize == Renormalize::none) return;
  __syncthreads();
  for (int t = threadIdx.x; t < spans.own_length(shape); t += kThreads) {
    renormalize(shape, route, spans.begin() + t, rows);
  }
}

__global__ void __launch_bounds__(kThreads)
    route_backward_kernel(Routing shape, Route route, const float* all_dweights, const float* daux,
                          float* dlogits) {
  const Index team = (static_cast<Index>(blockIdx.x) * kThreads + threadIdx.x) / kTeam;
  const Index token = min(team, shape.tokens - 1);
  const float* logits = as<const float>(route.logits) + token * shape.experts;
  const float* weights = as<const float>(route.weights) + token * shape.k;
  const float *dweights = all_dweights + token * shape.k, *slopes = as<const float>(route.slopes);
  const int* chosen = as<const int>(route.chosen) + token * shape.k;
  prefetch(logits), prefetch(weights), prefetch(dweights), prefetch(chosen);
  if (threadIdx.x == 0) prefetch(slopes), prefetch(daux);
  await_earlier_kernels();

  const float dloss = *daux;
  float mean_dweight = 0, mean_slope = 0;
  for (int j = 0; j < shape.k; ++j) mean_dweight += weights[j] * dweights[j];
  const Softmax softmax = team_softmax(logits, shape.experts);
  for (int e = threadIdx.x % kTeam; e < shape.experts; e += kTeam) {
    mean_slope += softmax(logits[e]) * slopes[e];
  }
  mean_slope = team_sum(mean_slope);
  if (team != token) return;
  const float over_all = route.renormalize == Renormalize::none ? mean_dweight : 0;
  for (int e = threadIdx.x % kTeam; e < shape.experts; e += kTeam) {
    float gradient = softmax(logits[e]) * (dloss * (slopes[e] - mean_slope) - over_all);
    for (int j = 0; j < shape.k; ++j) {
      if (chosen[j] == e) gradient += weights[j] * (dweights[j] - (mean_dweight - over_all));
    }
    dlogits[token * shape.experts + e] = gradient;
  }
}

}  // namespace

Index moe_route_scratch(Routing shape) {
  return 2 * shape.tokens + Index{shape.experts} * (shape.k + 1) * kMostSpans;
}

void moe_route(Routing shape, Route route, int counted, Address rows, Address load, Address aux,
               Address scratch, Address stream) {
  check_shape(shape);
  Spans spans;
  spans.length = ceil_div<Index>(shape.tokens, kMostSpans * 32) * 32;  // warps loop as one
  spans.count = ceil_div<Index>(shape.tokens, spans.length);
  spans.softmaxes = as<Softmax>(scratch);
  spans.masses = reinterpret_cast<float*>(spans.softmaxes + shape.tokens);
  spans.choices = reinterpret_cast<int*>(spans.masses + Index{shape.experts} * kMostSpans);
  launch_early("moe_route", choose_kernel, spans.count, kThreads, stream, shape, route, spans);
  launch_early("moe_route", place_kernel, spans.count + 1, kThreads, stream, shape, route, spans,
               counted, as<Index>(rows), as<Index>(load), as<float>(aux));
}

void moe_route_backward(Routing shape, Route route, Address dweights, Address daux, Address dlogits,
                        Address stream) {
  check_shape(shape);
  const unsigned blocks = ceil_div<Index>(shape.tokens, kThreads / kTeam);
  launch_early("moe_route_backward", route_backward_kernel, blocks, kThreads, stream, shape, route,
               as<const float>(dweights), as<const float>(daux), as<float>(dlogits));
}

}  // namespace stepgraph
