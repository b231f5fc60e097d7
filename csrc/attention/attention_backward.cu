// Attention's backward in two kernels, for dq and for dk and dv, which each compute the weights.
//
// That is seven products where one kernel would need five. In return there are no atomics, and no
// fp32 copy of dq to clear and to round.
#include "attention/attention_backward.cuh"

namespace stepgraph {
namespace attention {
namespace {

// What the first kernel leaves the second about a tile of queries.
struct alignas(16) QueryNotes {
  float log_sums[kTile], offsets[kTile];
  unsigned tags[kTile];

  // So that a thread finds those of its columns side by side, four for each 16.
  [[maybe_unused]] static STEPGRAPH_INLINE int slot(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }
  template <typename T>
  static STEPGRAPH_INLINE Pack<T, 4> own(const T (&field)[kTile], int sixteen) {
    return load_raw<4>(field + sixteen * 16 + threadIdx.x % 4 * 4);
  }
};

template <int kPanels, bool kDropout, typename Plan>
struct QueriesShared {
  Panel q[Plan::kGroups][kPanels], d_out[Plan::kGroups][kPanels];
  KeyStream<kPanels, kDropout, Plan> stream;
};

template <int kPanels, typename Plan>
struct KeysShared {
  Panel k[Plan::kGroups][kPanels], v[Plan::kGroups][kPanels];
  Panel q[Plan::kStages][kPanels], d_out[Plan::kStages][kPanels];
  QueryNotes notes[Plan::kStages];
  Ring<Plan> ring;
};

template <typename T, int kPanels, bool kDropout, typename Plan>
__global__ void __launch_bounds__(Plan::kThreads, Plan::kBlocks)
    attention_queries_kernel(const __grid_constant__ BackwardArguments a) {
#if STEPGRAPH_HOPPER
  auto& shared = shared_memory<QueriesShared<kPanels, kDropout, Plan>>();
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
      ring.own_tiles.arrive_expecting(2 * sizeof(shared.q));
      for (int i = 0; i < Plan::kGroups; ++i) {
        load_tile(shared.q[i], a.q, first + i, place.head, place.batch, ring.own_tiles);
        load_tile(shared.d_out[i], a.d_out, first + i, place.head, place.batch, ring.own_tiles);
      }
    }
    ring.prime(steps, fill);
  }
  const unsigned query_tags[2] = {tags.of_query(row), tags.of_query(row + 8)};
  const auto line = std::int64_t{place.index} * p.query_tiles + min(tile, p.query_tiles - 1);
  float log_sums[2], offsets[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    log_sums[half] = as<const float>(p.log_sums)[line * kTile + own_row() + 8 * half];
    offsets[half] = __fdividef(output_product<T, kPanels>(a, place, row + 8 * half), p.keep_scale);
  }
  if (tile < p.query_tiles && own_column() == 0) {
    QueryNotes& notes = as<QueryNotes>(a.d.scratch)[line];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int slot = notes.slot(own_row() + 8 * half);
      notes.log_sums[slot] = log_sums[half], notes.offsets[slot] = offsets[half];
      if (kDropout) notes.tags[slot] = query_tags[half];
    }
  }
  ring.own_tiles.wait(0);

  Accumulator dq[kPanels] = {};
  for (int step = 0; step < own_steps; ++step) {
    const int stage = ring.stage(step);
    Accumulator x, dx;  // scores and then weights, and their gradients
    ring.acquire(step);
    begin_products();
    multiply_transposed<T>(x, shared.q[group], stream.k[stage]);
    end_products();
    multiply_transposed<T>(dx, shared.d_out[group], stream.v[stage]);
    end_products();
    if (loads) ring.refill(step, steps, fill);

    await_products<1>(x);
    forbid<false>(x, p, place.batch, place.head, tile, step);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      x.at[i] = power_of_2(x.at[i] * p.log2_scale - log_sums[x.half_of(i)]);
    await_products(dx);
    if (kDropout) stream.tags[stage].apply(dx, query_tags, p.threshold);
#pragma unroll
    for (int i = 0; i < 32; ++i) dx.at[i] = x.at[i] * (dx.at[i] - offsets[x.half_of(i)]);
    Operand d_scores = rounded<T>(dx);

    begin_products(d_scores, dq);
    multiply_add<T>(dq, d_scores, stream.k[stage]);
    end_products();
    await_products(dq);
    ring.release(step);
  }
  ring.leave(own_steps, steps);
  if (tile >= p.query_tiles) return;

  scale_rows(dq, p.scale * p.keep_scale, p.scale * p.keep_scale);
  store_tile<T>(dq, shared.q[group], a.dq, tile, place, group);
  sum_columns<T>(shared.q[group], a, place.batch, tile, place.head);
  finish_stores();
#endif
}

// Its matrices are transposed: rows are keys. It goes through the queries from the last tile back,
// and for each through the heads that share these keys.
template <typename T, int kPanels, bool kDropout, typename Plan>
__global__ void __launch_bounds__(Plan::kThreads, Plan::kBlocks)
    attention_keys_kernel(const __grid_constant__ BackwardArguments a) {
#if STEPGRAPH_HOPPER
  auto& shared = shared_memory<KeysShared<kPanels, Plan>>();
  auto& ring = shared.ring;
  const Problem& p = a.p;
  const Place place(p.key_heads);
  if (place.batch >= p.batches) return;
  const int warp = own_warp(), group = Plan::kGroups > 1 ? warp / 4 : 0;
  const int first = place.turn * Plan::kGroups, tile = first + group;
  const auto steps_of = [&](int keys) {
    return keys < p.key_tiles ? max(p.query_tiles - (p.causal ? keys : 0), 0) * p.sharing : 0;
  };
  const int steps = steps_of(first), own_steps = steps_of(tile);
  const bool loads = warp == 0;

  struct Cursor {
    int tile, member;
    STEPGRAPH_INLINE void advance(int sharing) {
      if (++member == sharing) member = 0, --tile;
    }
  };
  Cursor loading{p.query_tiles - 1, 0}, current = loading;
  const auto fill = [&](int step, Barrier& landed) {
    if (elected()) {
      const int stage = ring.stage(step), head = place.head * p.sharing + loading.member;
      const auto line = std::int64_t{place.batch * p.heads + head} * p.query_tiles + loading.tile;
      landed.arrive_expecting(2 * sizeof(shared.q[0]) + sizeof(QueryNotes));
      load_tile(shared.q[stage], a.q, loading.tile, head, place.batch, landed);
      load_tile(shared.d_out[stage], a.d_out, loading.tile, head, place.batch, landed);
      start_load(shared.notes[stage], as<const QueryNotes>(a.d.scratch) + line, landed);
    }
    loading.advance(p.sharing);
  };

  ring.start();
  if (loads) {
    if (elected()) {
      ring.own_tiles.arrive_expecting(2 * sizeof(shared.k));
      for (int i = 0; i < Plan::kGroups; ++i) {
        load_tile(shared.k[i], a.k, first + i, place.head, place.batch, ring.own_tiles);
        load_tile(shared.v[i], a.v, first + i, place.head, place.batch, ring.own_tiles);
      }
    }
    ring.prime(steps, fill);
  }
  const auto tag_for = [&](int member) {
    const Tags tags(kDropout ? p.seed : 0, place.index * p.sharing + member);
    return tags.of_keys(tile * kTile + own_row());
  };
  unsigned keys_tag = tag_for(0);
  ring.own_tiles.wait(0);

  Accumulator dk[kPanels] = {}, dv[kPanels] = {};
  for (int step = 0; step < own_steps; ++step, current.advance(p.sharing)) {
    const int stage = ring.stage(step);
    const QueryNotes& notes = shared.notes[stage];
    Accumulator x, dx;
    ring.acquire(step);
    begin_products();
    multiply_transposed<T>(x, shared.k[group], shared.q[stage]);
    end_products();
    multiply_transposed<T>(dx, shared.v[group], shared.d_out[stage]);
    end_products();
    if (loads) ring.refill(step, steps, fill);
    if (kDropout && p.sharing > 1) keys_tag = tag_for(current.member);

    await_products<1>(x);
    forbid<true>(x, p, place.batch, place.head * p.sharing + current.member, current.tile, tile);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float log_sum = notes.own(notes.log_sums, i / 8).at[i / 4 % 2 * 2 + i % 2];
      x.at[i] = power_of_2(x.at[i] * p.log2_scale - log_sum);
    }
    await_products(dx);
#pragma unroll
    for (int sixteen = 0; sixteen < 4; ++sixteen) {
      const auto offsets = notes.own(notes.offsets, sixteen);
      const auto query_tags = notes.own(notes.tags, sixteen);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = sixteen * 8 + j / 2 * 4 + j % 2;  // and i + 2, for the key 8 further on
        const float upper = x.at[i] * offsets.at[j], lower = x.at[i + 2] * offsets.at[j];
        if (kDropout) drop(x.at[i], x.at[i + 2], query_tags.at[j], keys_tag, p.threshold);
        dx.at[i] = x.at[i] * dx.at[i] - upper, dx.at[i + 2] = x.at[i + 2] * dx.at[i + 2] - lower;
      }
    }
    Operand weights = rounded<T>(x), d_scores = rounded<T>(dx);

    begin_products(weights, d_scores, dk, dv);
    multiply_add<T>(dv, weights, shared.d_out[stage]);
    multiply_add<T>(dk, d_scores, shared.q[stage]);
    end_products();
    await_products(dk, dv);
    ring.release(step);
  }
  ring.leave(own_steps, steps);
  if (tile >= p.key_tiles) return;

  scale_rows(dk, p.scale * p.keep_scale, p.scale * p.keep_scale);
  store_tile<T>(dk, shared.k[group], a.dk, tile, place, group);
  scale_rows(dv, p.keep_scale, p.keep_scale);
  store_tile<T>(dv, shared.v[group], a.dv, tile, place, group);
  sum_columns<T>(shared.k[group], a, place.batch, tile, p.heads + place.head);
  sum_columns<T>(shared.v[group], a, place.batch, tile, p.heads + p.key_heads + place.head);
  finish_stores();
#endif
}

BackwardArguments arguments_for(const Attention& op, const AttentionGradients& d) {
  const auto of_queries = [&](const Heads& x) { return tensor_map(op, x, op.heads, op.queries); };
  const auto of_keys = [&](const Heads& x) { return tensor_map(op, x, op.key_heads, op.keys); };
  return {of_queries(op.q),  of_keys(op.k),   of_keys(op.v),
          of_queries(d.out), of_queries(d.q), of_keys(d.k),
          of_keys(d.v),      Problem(op),     d};
}

template <typename T, int kPanels, bool kDropout>
void launch_both(const BackwardArguments& a, Address stream) {
  using Queries = std::conditional_t<kPanels == 1, Plan<2, 2, 3>, Plan<3, 1, 3>>;
  using Keys = std::conditional_t<kPanels == 1, Plan<1, 3, 3>, Plan<1, 2, 2>>;
  launch<Queries, QueriesShared<kPanels, kDropout, Queries>>(
      attention_queries_kernel<T, kPanels, kDropout, Queries>, a, a.p.heads, a.p.query_tiles,
      stream);
  launch<Keys, KeysShared<kPanels, Keys>>(attention_keys_kernel<T, kPanels, kDropout, Keys>, a,
                                          a.p.key_heads, a.p.key_tiles, stream);
}

}  // namespace
}  // namespace attention

void attention_backward(const Attention& op, const AttentionGradients& gradients, Address stream) {
  using namespace attention;
  const BackwardArguments arguments = arguments_for(op, gradients);
  if (is_short(op)) {
    short_backward(arguments, stream);
  } else {
    dispatch_attention(op, [&](auto type, auto panels, auto dropout) {
      launch_both<decltype(type), panels(), dropout()>(arguments, stream);
    });
  }
}

}  // namespace stepgraph
