// Attention's backward in one kernel, where a block can hold a whole head: at most 2 x 2 tiles, one
// panel wide. Such a head is bound by memory, and here its five inputs are read only once.
#include "attention/attention_backward.cuh"

namespace stepgraph::attention {
namespace {

using ShortPlan = Plan<2, 2, 1>;

// Pairs of tiles are [query][key]. The weights take the place of k and v.
struct ShortShared {
  Panel q[2][1], d_out[2][1];
  union {
    Panel kv[2][2][1];
    Panel weights[2][2][1];
  };
  Panel d_scores[2][2][1];
  KeyTags tags[2];
  Barrier landed[2];
};

template <typename T, bool kDropout>
__global__ void __launch_bounds__(ShortPlan::kThreads, ShortPlan::kBlocks)
    attention_short_kernel(const __grid_constant__ BackwardArguments a) {
#if STEPGRAPH_HOPPER
  auto& shared = shared_memory<ShortShared>();
  auto &k = shared.kv[0], &v = shared.kv[1];
  const Problem& p = a.p;
  const Place place(p.heads);
  await_earlier_kernels();
  if (place.batch >= p.batches) return;
  const int warp = own_warp(), tile = warp / 4, row = tile * kTile + own_row();
  const auto exists = [&](int queries, int keys) {
    return queries < p.query_tiles && keys < visible_tiles(p, queries);
  };

  if (warp == 0 && elected()) {
    for (Barrier& barrier : shared.landed) barrier.start(1);
    publish();
    shared.landed[0].arrive_expecting(6 * sizeof(Panel));
    shared.landed[1].arrive_expecting(2 * sizeof(Panel));
    for (int i = 0; i < 2; ++i) {
      load_tile(shared.q[i], a.q, i, place.head, place.batch, shared.landed[0]);
      load_tile(shared.d_out[i], a.d_out, i, place.head, place.batch, shared.landed[0]);
    }
    for (int i = 0; i < 2; ++i) {
      load_tile(k[i], a.k, i, place.head, place.batch, shared.landed[i]);
      load_tile(v[i], a.v, i, place.head, place.batch, shared.landed[i]);
    }
  }
  const Tags tags(kDropout ? p.seed : 0, place.index);
  const auto line = std::int64_t{place.index} * p.query_tiles + min(tile, p.query_tiles - 1);
  float log_sums[2], offsets[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    log_sums[half] = as<const float>(p.log_sums)[line * kTile + own_row() + 8 * half];
    offsets[half] = __fdividef(output_product<T, 1>(a, place, row + 8 * half), p.keep_scale);
  }
  const unsigned query_tags[2] = {tags.of_query(row), tags.of_query(row + 8)};
  if (kDropout && warp % 4 == 1) shared.tags[tile].fill(tags, tile * kTile);
  const auto scores_of = [&](int keys) {
    const auto at = p.map.index_of(p.map.matrix_of(place.batch, place.head), tile, keys);
    const unsigned code = !exists(tile, keys) ? kWhole
                          : p.map.codes       ? agreed(as<const std::uint8_t>(p.map.codes)[at])
                                              : code_without_map(p, tile, keys);
    return Scores<T, Form<1, false, kDropout>, false>(p, place.batch, place.head, tile, keys, code);
  };
  const decltype(scores_of(0)) scores[] = {scores_of(0), scores_of(1)};
  __syncthreads();

  // First a group owns queries.

  Operand weights[2] = {};
#pragma unroll
  for (int keys = 0; keys < 2; ++keys) {
    shared.landed[keys].wait(0);
    if (!exists(tile, keys)) continue;
    Accumulator x, dx;
    begin_products();
    multiply_transposed<T>(x, shared.q[tile], k[keys]);
    multiply_transposed<T>(dx, shared.d_out[tile], v[keys]);
    end_products();
    await_products(x, dx);
    scores[keys].forbid(x);
    Accumulator kept;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      kept.at[i] = x.at[i] = power_of_2(x.at[i] * p.log2_scale - log_sums[x.half_of(i)]);
    if (kDropout) shared.tags[keys].apply(kept, query_tags, p.threshold);
#pragma unroll
    for (int i = 0; i < 32; ++i) dx.at[i] = kept.at[i] * dx.at[i] - x.at[i] * offsets[x.half_of(i)];
    weights[keys] = rounded<T>(kept);
    write(shared.d_scores[tile][keys][0], rounded<T>(dx));
  }
  __syncwarp();
  Accumulator dq[1] = {}, dk[1] = {}, dv[1] = {};
#pragma unroll
  for (int keys = 0; keys < 2; ++keys) {
    if (!exists(tile, keys)) continue;
    Operand d_scores = read(shared.d_scores[tile][keys][0]);
    begin_products(d_scores, dq);
    multiply_add<T>(dq, d_scores, k[keys]);
    end_products();
    await_products(dq);
  }
  __syncthreads();
#pragma unroll
  for (int keys = 0; keys < 2; ++keys) write(shared.weights[tile][keys][0], weights[keys]);
  publish();
  __syncthreads();

  // Then it owns keys, and it alone reads their columns of tiles, where its results then go.
#pragma unroll
  for (int queries = 0; queries < 2; ++queries) {
    if (!exists(queries, tile)) continue;
    begin_products(dk, dv);
    transposed_multiply_add<T>(dk[0], shared.d_scores[queries][tile][0], shared.q[queries][0]);
    transposed_multiply_add<T>(dv[0], shared.weights[queries][tile][0], shared.d_out[queries][0]);
    end_products();
    await_products(dk, dv);
  }
  sync_group(tile);
  auto &staged_q = shared.d_scores[0][tile], &staged_k = shared.d_scores[1][tile];
  auto& staged_v = shared.weights[0][tile];
  scale_rows(dq, p.scale * p.keep_scale, p.scale * p.keep_scale);
  store_tile<T>(dq, staged_q, a.dq, tile, place, tile);
  scale_rows(dk, p.scale * p.keep_scale, p.scale * p.keep_scale);
  store_tile<T>(dk, staged_k, a.dk, tile, place, tile);
  scale_rows(dv, p.keep_scale, p.keep_scale);
  store_tile<T>(dv, staged_v, a.dv, tile, place, tile);
  if (tile < p.query_tiles) {
    sum_columns<T>(staged_q, a, place.batch, tile, place.head);
    sum_columns<T>(staged_k, a, place.batch, tile, p.heads + place.head);
    sum_columns<T>(staged_v, a, place.batch, tile, 2 * p.heads + place.head);
  }
  finish_stores();
#endif
}

}  // namespace

bool is_short(const Attention& op) {
  return std::max(op.width, op.value_width) <= 64 && op.heads == op.key_heads && !op.changes.any &&
         std::max(op.queries, op.keys) <= 2 * kTile;
}

void short_backward(const BackwardArguments& arguments, Address stream) {
  dispatch_attention(arguments.p, [&](auto type, auto) {
    using T = decltype(type);
    const auto kernel =
        arguments.p.seed ? attention_short_kernel<T, true> : attention_short_kernel<T, false>;
    launch<ShortPlan, ShortShared>(kernel, arguments, arguments.p.heads, 1, stream);
  });
}

}  // namespace stepgraph::attention
