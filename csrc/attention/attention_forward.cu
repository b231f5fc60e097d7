// Attention's forward, after FlashAttention (Dao et al., 2022): scores never leave the registers.
//
//   weights = e^(scores - base)      sum += weights      out += dropout(weights) v
//   at the end: out *= keep_scale / sum
//
// A row's base follows its largest score only once that is kSlack ahead, so most tiles rescale
// nothing. A row with no key allowed gives zeros, as torch's attention does. A sink is a first key
// that has a score and no value.
//
// Reference: spelled_out in tests/support/attention.py.
#include <cfloat>

#include "attention/attention_scores.cuh"

namespace stepgraph {
namespace attention {
namespace {

[[maybe_unused]] constexpr float kSlack = 8;  // so weights stay under 256, which fp16 holds

struct ForwardArguments {
  CUtensorMap q, k, v, out;
  Problem p;
};

template <typename Form>
struct ForwardShared {
  Panel q[Form::Forward::kGroups][Form::kPanels];
  KeyStream<Form, typename Form::Forward> stream;
};

// The base of plain scores is an exponent of 2, and that of changed ones a score.
template <bool kChanged>
struct Softmax {
  float base[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {};  // over this thread's columns

  STEPGRAPH_INLINE void start_with(float sink) {
    base[0] = base[1] = fmaxf(sink, -FLT_MAX);
    sum[0] = sum[1] = own_column() == 0 ? power_of_2(sink - base[0]) : 0;
  }

  // Turns scores into weights, and keeps `out` on their scale.
  template <int kPanels>
  STEPGRAPH_INLINE void advance(Accumulator& x, Accumulator (&out)[kPanels], float log2_scale) {
    const float before = kChanged ? 1 : log2_scale, after = kChanged ? kLog2E : 1;
    const auto exponent = [&](float score, int half) {
      return (score * before - base[half]) * after;
    };
    float top[2] = {x.at[0], x.at[2]};
#pragma unroll
    for (int i = 0; i < 32; ++i) top[x.half_of(i)] = fmaxf(top[x.half_of(i)], x.at[i]);
    if (__any_sync(0xffffffffu, fmaxf(exponent(top[0], 0), exponent(top[1], 1)) > kSlack)) {
      float factor[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(base[half], row_max(top[half]) * before);
        factor[half] = power_of_2((base[half] - raised) * after);
        base[half] = raised, sum[half] *= factor[half];
      }
      scale_rows(out, factor[0], factor[1]);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      x.at[i] = power_of_2(exponent(x.at[i], x.half_of(i)));
      sum[x.half_of(i)] += x.at[i];
    }
  }
};

template <typename T, typename Form, typename Plan = typename Form::Forward>
__global__ void __launch_bounds__(Plan::kThreads, Plan::kBlocks)
    attention_forward_kernel(const __grid_constant__ ForwardArguments a) {
#if STEPGRAPH_HOPPER
  auto& shared = shared_memory<ForwardShared<Form>>();
  auto& stream = shared.stream;
  auto& ring = stream.ring;
  const Problem& p = a.p;
  const Place place(p.heads);
  await_earlier_kernels();
  if (place.batch >= p.batches) return;
  const Tags tags(Form::drops(p) ? p.seed : 0, place.index);
  const QueryWork<Plan> work(p, place, kForward);
  const auto fill = stream.filler(p, a.k, a.v, place, work, tags);

  ring.start();
  if (work.loads) {
    if (elected()) {
      ring.own_tiles.arrive_expecting(sizeof(shared.q));
      for (int i = 0; i < Plan::kGroups; ++i)
        load_tile(shared.q[i], a.q, work.first + i, place.head, place.batch, ring.own_tiles);
    }
    ring.prime(work.steps, fill);
  }
  const unsigned query_tags[2] = {tags.of_query(work.row), tags.of_query(work.row + 8)};
  Softmax<Form::kChanged> softmax;
  if (Form::kChanged && p.changes.sinks)
    softmax.start_with(as<const float>(p.changes.sinks)[place.head]);
  const auto scores_of = [&](int step) {
    const auto [key_tile, code] = work.visit(p, step);
    return Scores<T, Form, false>(p, place.batch, place.head, work.tile, key_tile, code);
  };
  auto scores = scores_of(0);
  ring.own_tiles.wait(0);

  Accumulator out[Form::kPanels] = {};
  for (int step = 0; step < work.own_steps; ++step) {
    const int stage = ring.stage(step);
    if (Plan::kGroups > 1 && scores.skipped()) {
      scores = scores_of(step + 1);
      ring.pass(step, work.steps, work.loads, fill);
      continue;
    }
    Accumulator x;
    ring.acquire(step);
    begin_products();
    multiply_transposed<T>(x, shared.q[work.group], stream.k[stage]);
    end_products();
    if (work.loads) ring.refill(step, work.steps, fill);
    await_products(x);

    scores.finish(p, x, p.changes.bias, stream.bias[stage]);
    softmax.advance(x, out, p.log2_scale);
    if (Form::drops(p)) stream.tags[stage].apply(x, query_tags, p.threshold);
    Operand weights = rounded<T>(x);

    begin_products(weights, out);
    multiply_add<T>(out, weights, stream.v[stage]);
    end_products();
    scores = scores_of(step + 1);
    await_products(out);
    ring.release(step);
  }
  ring.leave(work.own_steps, work.steps);
  if (work.tile >= p.query_tiles) return;

  float factor[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = row_sum(softmax.sum[half]), base = softmax.base[half];
    const auto at = std::int64_t{place.index} * p.query_tiles * kTile + work.row + 8 * half;
    factor[half] = sum == 0 ? 0 : __fdividef(p.keep_scale, sum);
    if (own_column() != 0) continue;
    as<float>(p.log_sums)[at] = sum == 0 ? INFINITY : (Form::kChanged ? 0 : base) + __log2f(sum);
    if (Form::kChanged) as<float>(p.bases)[at] = base;
  }
  scale_rows(out, factor[0], factor[1]);
  store_tile<T>(out, shared.q[work.group], a.out, work.tile, place, work.group);
  finish_stores();
#endif
}

}  // namespace
}  // namespace attention

void attention_forward(const Attention& op, Address stream) {
  using namespace attention;
  const ForwardArguments arguments{tensor_map(op, op.q, op.heads, op.queries, op.width),
                                   tensor_map(op, op.k, op.key_heads, op.keys, op.width),
                                   tensor_map(op, op.v, op.key_heads, op.keys, op.value_width),
                                   tensor_map(op, op.out, op.heads, op.queries, op.value_width),
                                   Problem(op)};
  dispatch_attention(op, [&](auto type, auto form) {
    using Form = decltype(form);
    using Plan = typename Form::Forward;
    launch<Plan, ForwardShared<Form>>(attention_forward_kernel<decltype(type), Form>, arguments,
                                      op.heads, ceil_div(arguments.p.query_tiles, Plan::kGroups),
                                      stream);
  });
}

}  // namespace stepgraph
