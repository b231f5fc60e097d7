// Attention's forward, after FlashAttention (Dao et al., 2022): scores never leave the registers.
//
//   weights = 2^(scores * log2_scale - base)      sum += weights      out += dropout(weights) v
//   at the end: out *= keep_scale / sum           log_sums = base + log2(sum)
//
// A row's base follows its largest exponent only once that is kSlack ahead, so most tiles rescale
// nothing. A row with no key allowed gives zeros, as torch's attention does.
//
// Reference: spelled_out in tests/support/attention.py.
#include "attention/attention.cuh"

namespace stepgraph {
namespace attention {
namespace {

[[maybe_unused]] constexpr float kSlack = 8;  // so weights stay under 256, which fp16 holds

struct ForwardArguments {
  CUtensorMap q, k, v, out;
  Problem p;
};

template <int kPanels, bool kDropout, typename Plan>
struct ForwardShared {
  Panel q[Plan::kGroups][kPanels];
  KeyStream<kPanels, kDropout, Plan> stream;
};

struct Softmax {
  float base[2] = {-1e38f, -1e38f};
  float sum[2] = {};  // over this thread's columns

  // Turns scores into weights, and keeps `out` on their scale.
  template <int kPanels>
  STEPGRAPH_INLINE void advance(Accumulator& x, Accumulator (&out)[kPanels], float log2_scale) {
    float top[2] = {x.at[0], x.at[2]};
#pragma unroll
    for (int i = 0; i < 32; ++i) top[x.half_of(i)] = fmaxf(top[x.half_of(i)], x.at[i]);
    const float ahead = fmaxf(top[0] * log2_scale - base[0], top[1] * log2_scale - base[1]);
    if (__any_sync(0xffffffffu, ahead > kSlack)) {
      float factor[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(base[half], row_max(top[half]) * log2_scale);
        factor[half] = power_of_2(base[half] - raised);
        base[half] = raised, sum[half] *= factor[half];
      }
      scale_rows(out, factor[0], factor[1]);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      x.at[i] = power_of_2(x.at[i] * log2_scale - base[x.half_of(i)]);
      sum[x.half_of(i)] += x.at[i];
    }
  }
};

template <typename T, int kPanels, bool kDropout, typename Plan>
__global__ void __launch_bounds__(Plan::kThreads, Plan::kBlocks)
    attention_forward_kernel(const __grid_constant__ ForwardArguments a) {
#if STEPGRAPH_HOPPER
  auto& shared = shared_memory<ForwardShared<kPanels, kDropout, Plan>>();
  auto& stream = shared.stream;
  auto& ring = stream.ring;
  const Problem& p = a.p;
  const Place place(p.heads);
  if (place.batch >= p.batches) return;
  const Tags tags(kDropout ? p.seed : 0, place.index);
  const auto [group, first, tile, row, steps, own_steps, loads] =
      QueryWork<Plan>(p, place, own_warp());
  const auto fill = stream.filler(p, a.k, a.v, place, tags);

  ring.start();
  if (loads) {
    if (elected()) {
      ring.own_tiles.arrive_expecting(sizeof(shared.q));
      for (int i = 0; i < Plan::kGroups; ++i)
        load_tile(shared.q[i], a.q, first + i, place.head, place.batch, ring.own_tiles);
    }
    ring.prime(steps, fill);
  }
  const unsigned query_tags[2] = {tags.of_query(row), tags.of_query(row + 8)};
  ring.own_tiles.wait(0);

  Accumulator out[kPanels] = {};
  Softmax softmax;
  for (int step = 0; step < own_steps; ++step) {
    const int stage = ring.stage(step);
    Accumulator scores;
    ring.acquire(step);
    begin_products();
    multiply_transposed<T>(scores, shared.q[group], stream.k[stage]);
    end_products();
    if (loads) ring.refill(step, steps, fill);
    await_products(scores);

    forbid<false>(scores, p, place.batch, place.head, tile, step);
    softmax.advance(scores, out, p.log2_scale);
    if (kDropout) stream.tags[stage].apply(scores, query_tags, p.threshold);
    Operand weights = rounded<T>(scores);

    begin_products(weights, out);
    multiply_add<T>(out, weights, stream.v[stage]);
    end_products();
    await_products(out);
    ring.release(step);
  }
  ring.leave(own_steps, steps);
  if (tile >= p.query_tiles) return;

  float factor[2];
  float* log_sums = as<float>(p.log_sums) + std::int64_t{place.index} * p.query_tiles * kTile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = row_sum(softmax.sum[half]);
    factor[half] = sum == 0 ? 0 : __fdividef(p.keep_scale, sum);
    if (own_column() == 0)
      log_sums[row + 8 * half] = sum == 0 ? INFINITY : softmax.base[half] + __log2f(sum);
  }
  scale_rows(out, factor[0], factor[1]);
  store_tile<T>(out, shared.q[group], a.out, tile, place, group);
  finish_stores();
#endif
}

template <typename T, int kPanels, bool kDropout, typename Plan>
void launch_forward(const Attention& op, Address stream) {
  const ForwardArguments arguments{tensor_map(op, op.q, op.heads, op.queries),
                                   tensor_map(op, op.k, op.key_heads, op.keys),
                                   tensor_map(op, op.v, op.key_heads, op.keys),
                                   tensor_map(op, op.out, op.heads, op.queries), Problem(op)};
  launch<Plan, ForwardShared<kPanels, kDropout, Plan>>(
      attention_forward_kernel<T, kPanels, kDropout, Plan>, arguments, op.heads,
      arguments.p.query_tiles, stream);
}

}  // namespace
}  // namespace attention

void attention_forward(const Attention& op, Address stream) {
  using namespace attention;
  dispatch_attention(op, [&](auto type, auto panels, auto dropout) {
    using Chosen = std::conditional_t<panels() == 1, Plan<1, 4, 2>, Plan<2, 2, 2>>;
    launch_forward<decltype(type), panels(), dropout(), Chosen>(op, stream);
  });
}

}  // namespace stepgraph
