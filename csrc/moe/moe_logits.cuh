// One token's logits, shared by a team of neighbouring lanes: their softmax and their ranking.
#pragma once

#include <cfloat>

#include "moe/moe.cuh"

namespace stepgraph {

constexpr int kTeam = 4;

// The sum or the maximum over each run of kLanes lanes. The whole warp must call them.
template <int kLanes, typename T>
__device__ T sum_over(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

template <int kLanes>
__device__ float max_over(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, step));
  }
  return value;
}

struct alignas(8) Softmax {
  float top, scale;
  __device__ float operator()(float logit) const { return expf(logit - top) * scale; }
};

struct Pick {
  float score;
  int expert;
  __device__ bool beats(Pick other) const {
    return score > other.score || (score == other.score && expert < other.expert);
  }
};

class Logits {
 public:
  __device__ Logits(const float* row, int experts) : row_(row), experts_(experts) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = expert(i) < experts ? row[expert(i)] : 0;
  }

  // Calls body(expert, logit) for this lane's share.
  template <typename Body>
  __device__ void for_each(Body body) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (expert(i) < experts_) body(expert(i), held_[i]);
    }
#pragma unroll 1
    for (int e = expert(kHeld); e < experts_; e += kTeam) body(e, row_[e]);
  }

  __device__ Softmax softmax() const {
    float top = -INFINITY, sum = 0;
    for_each([&](int, float logit) { top = fmaxf(top, logit); });
    top = max_over<kTeam>(top);
    for_each([&](int, float logit) { sum += expf(logit - top); });
    return {top, 1 / sum_over<kTeam>(sum)};
  }

  // The next expert, by falling score and then by rising number.
  __device__ Pick best_after(Pick previous) const {
    Pick best = {-INFINITY, 0};
    for_each([&](int e, float logit) {
      // As torch.nan_to_num, so that even a token that has overflowed picks k different experts.
      const Pick pick = {logit != logit ? 0 : fminf(fmaxf(logit, -FLT_MAX), FLT_MAX), e};
      if (previous.beats(pick) && pick.beats(best)) best = pick;
    });
#pragma unroll
    for (int step = 1; step < kTeam; step *= 2) {
      const Pick pick = {__shfl_xor_sync(kWholeWarp, best.score, step),
                         __shfl_xor_sync(kWholeWarp, best.expert, step)};
      if (pick.beats(best)) best = pick;
    }
    return best;
  }

 private:
  static constexpr int kHeld = 4;  // in registers; any further ones are read again each time
  __device__ static int expert(int i) { return threadIdx.x % kTeam + i * kTeam; }

  const float* row_;
  int experts_;
  float held_[kHeld];
};

}  // namespace stepgraph
