// The first kernel of attention's backward: dq, the bias's gradient, and notes for the second.
#include "attention/attention_backward.cuh"

namespace stepgraph::attention {
namespace {

template <typename Form, typename Plan = typename Form::Queries>
struct QueriesShared {
  Panel q[Plan::kGroups][Form::kPanels], d_out[Plan::kGroups][Form::kPanels];
  KeyStream<Form, Plan> stream;
};

STEPGRAPH_INLINE void store_fragments(Address tiles, std::int64_t tile, const Operand& x) {
  uint4* target = as<uint4>(tiles) + tile * (4 * kGroupThreads) + threadIdx.x % kGroupThreads;
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    __stcs(target + i / 4 * kGroupThreads, uint4{x.at[i], x.at[i + 1], x.at[i + 2], x.at[i + 3]});
}

template <typename T, typename Form, typename Plan = typename Form::Queries>
__global__ void __launch_bounds__(Plan::kThreads, Plan::kBlocks)
    attention_queries_kernel(const __grid_constant__ BackwardArguments a) {
#if STEPGRAPH_HOPPER
  constexpr bool kChanged = Form::kChanged;
  auto& shared = shared_memory<QueriesShared<Form>>();
  auto& stream = shared.stream;
  auto& ring = stream.ring;
  const Problem& p = a.p;
  const Place place(p.heads);
  await_earlier_kernels();
  if (place.batch >= p.batches) return;
  const Tags tags(Form::drops(p) ? p.seed : 0, place.index);
  const QueryWork<Plan> work(p, place, kQueries);
  const int group = work.group, tile = work.tile;
  const auto fill = stream.filler(p, a.k, a.v, place, work, tags);

  ring.start();
  if (work.loads) {
    if (elected()) {
      ring.own_tiles.arrive_expecting(2 * sizeof(shared.q));
      for (int i = 0; i < Plan::kGroups; ++i) {
        load_tile(shared.q[i], a.q, work.first + i, place.head, place.batch, ring.own_tiles);
        load_tile(shared.d_out[i], a.d_out, work.first + i, place.head, place.batch,
                  ring.own_tiles);
      }
    }
    ring.prime(work.steps, fill);
  }
  const unsigned query_tags[2] = {tags.of_query(work.row), tags.of_query(work.row + 8)};
  const auto line = std::int64_t{place.index} * p.query_tiles + min(tile, p.query_tiles - 1);
  float log_sums[2], offsets[2], bases[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto at = line * kTile + own_row() + 8 * half;
    log_sums[half] = as<const float>(p.log_sums)[at];
    bases[half] = kChanged ? as<const float>(p.bases)[at] : 0;
    offsets[half] =
        __fdividef(output_product<T, Form::kPanels>(a, place, work.row + 8 * half), p.keep_scale);
  }
  if (tile < p.query_tiles && own_column() == 0) {
    QueryNotes& notes = as<QueryNotes>(a.d.scratch)[line];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = notes.slot(own_row() + 8 * half);
      notes.log_sums[slot] = log_sums[half], notes.offsets[slot] = offsets[half];
      if (kChanged) notes.bases[slot] = bases[half];
      if (Form::drops(p)) notes.tags[slot] = query_tags[half];
    }
  }
  const auto scores_of = [&](int step) {
    const auto [key_tile, code] = work.visit(p, step);
    return Scores<T, Form, false>(p, place.batch, place.head, work.tile, key_tile, code);
  };
  auto scores = scores_of(0);
  ring.own_tiles.wait(0);

  Accumulator dq[Form::kPanels] = {};
  for (int step = 0; step < work.own_steps; ++step) {
    const int stage = ring.stage(step);
    if (Plan::kGroups > 1 && scores.skipped()) {
      scores = scores_of(step + 1);
      ring.pass(step, work.steps, work.loads, fill);
      continue;
    }
    Accumulator x, dx;  // scores and then weights, and their gradients
    ring.acquire(step);
    begin_products();
    multiply_transposed<T>(x, shared.q[group], stream.k[stage]);
    end_products();
    multiply_transposed<T>(dx, shared.d_out[group], stream.v[stage]);
    end_products();
    if (work.loads) ring.refill(step, work.steps, fill);

    const auto centre = [&] {
      await_products(dx);
      if (Form::drops(p)) stream.tags[stage].apply(dx, query_tags, p.threshold);
#pragma unroll
      for (int i = 0; i < 32; ++i) dx.at[i] -= offsets[x.half_of(i)];
    };
    if (kChanged) centre();  // the cap's slope has no registers to wait in
    await_products<1>(x);
    scores.finish(p, x, p.changes.bias, stream.bias[stage], &dx);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      x.at[i] = weight_of<kChanged>(p, x.at[i], bases[x.half_of(i)], log_sums[x.half_of(i)]);
    if (!kChanged) centre();
#pragma unroll
    for (int i = 0; i < 32; ++i) dx.at[i] *= x.at[i];
    const auto stopped = [&](bool replaced) {
      Accumulator y = dx;
      scores.stop_where(p, replaced, y);
      return rounded<T>(y);
    };
    if (kChanged && a.d.bias && tile < p.query_tiles)
      store_fragments(a.d.bias, line * p.key_tiles + scores.key_tile(),
                      stopped(p.changes.fill_replaces_bias));
    Operand d_scores = stopped(p.changes.fill_replaces_product);

    begin_products(d_scores, dq);
    multiply_add<T>(dq, d_scores, stream.k[stage]);
    end_products();
    scores = scores_of(step + 1);
    await_products(dq);
    ring.release(step);
  }
  ring.leave(work.own_steps, work.steps);
  if (tile >= p.query_tiles) return;

  scale_rows(dq, p.scale * p.keep_scale, p.scale * p.keep_scale);
  store_tile<T>(dq, shared.q[group], a.dq, tile, place, group);
  sum_columns<T>(shared.q[group], a, place.batch, tile, place.head);
  if (kChanged && a.d.bias) {
    const auto* codes = as<const std::uint8_t>(p.map.codes) +
                        p.map.index_of(p.map.matrix_of(place.batch, place.head), tile, 0);
    for (int key_tile = p.map.codes ? 0 : work.own_steps; key_tile < p.key_tiles; ++key_tile)
      if (!p.map.codes || codes[key_tile] == kSkipped)
        store_fragments(a.d.bias, line * p.key_tiles + key_tile, {});
  }
  finish_stores();
#endif
}

}  // namespace

void queries_backward(const BackwardArguments& a, Address stream) {
  dispatch_attention(a.p, [&](auto type, auto form) {
    using Form = decltype(form);
    using Plan = typename Form::Queries;
    launch<Plan, QueriesShared<Form>>(attention_queries_kernel<decltype(type), Form>, a, a.p.heads,
                                      ceil_div(a.p.query_tiles, Plan::kGroups), stream);
  });
}

}  // namespace stepgraph::attention
