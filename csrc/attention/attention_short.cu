// Attention's backward in one kernel, where a block can hold a whole head: at most 256 positions,
// one panel wide. Here it has five products, and its five inputs are read only once.
//
// Each group owns a tile of queries, and sums their dq. The block takes the keys a tile at a time:
// all groups leave their weights and d_scores in shared memory, and then one of them makes that
// tile's dk from those, and another its dv.
#include "attention/attention_backward.cuh"

namespace stepgraph::attention {
namespace {

constexpr int kMostTiles = 4;

template <int kTiles>
using ShortPlan = Plan<kTiles, kMostTiles / kTiles, 1>;

// The first of each pair leads to dk, and the second to dv.
template <int kTiles>
struct ShortShared {
  Panel of_queries[2][kTiles][1];  // q and d_out
  Panel of_keys[2][kTiles][1];     // k and v, and in the end their gradients
  Panel of_scores[2][kTiles];      // d_scores and the weights, for each tile of queries
  KeyTags tags[kTiles];
  Barrier landed[kTiles];  // a tile of keys; with the first, all queries
};

template <typename T, int kTiles, bool kDropout>
__global__ void __launch_bounds__(ShortPlan<kTiles>::kThreads, ShortPlan<kTiles>::kBlocks)
    attention_short_kernel(const __grid_constant__ BackwardArguments a) {
#if STEPGRAPH_HOPPER
  auto& shared = shared_memory<ShortShared<kTiles>>();
  auto &q = shared.of_queries[0], &d_out = shared.of_queries[1];
  auto &k = shared.of_keys[0], &v = shared.of_keys[1];
  const Problem& p = a.p;
  const Place place(p.heads);
  await_earlier_kernels();
  if (place.batch >= p.batches) return;
  const int warp = own_warp(), tile = warp / 4, row = tile * kTile + own_row();

  if (warp == 0 && elected()) {
    for (Barrier& barrier : shared.landed) barrier.start(1);
    publish();
#pragma unroll 1
    for (int keys = 0; keys < p.key_tiles; ++keys) {
      Barrier& landed = shared.landed[keys];
      const int queries = keys == 0 ? p.query_tiles : 0;
      landed.arrive_expecting(2 * (1 + queries) * sizeof(Panel));
      for (int i = 0; i < queries; ++i) {
        load_tile(q[i], a.q, i, place.head, place.batch, landed);
        load_tile(d_out[i], a.d_out, i, place.head, place.batch, landed);
      }
      load_tile(k[keys], a.k, keys, place.head, place.batch, landed);
      load_tile(v[keys], a.v, keys, place.head, place.batch, landed);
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
  const int seen = tile < p.query_tiles ? visible_tiles(p, tile) : 0;
  const auto scores_of = [&](int keys) {
    const auto at = p.map.index_of(p.map.matrix_of(place.batch, place.head), tile, keys);
    const unsigned code = keys >= seen  ? kWhole
                          : p.map.codes ? agreed(as<const std::uint8_t>(p.map.codes)[at])
                                        : code_without_map(p, tile, keys);
    return Scores<T, Form<1, false, kDropout>, false>(p, place.batch, place.head, tile, keys, code);
  };
  auto scores = scores_of(0);
  __syncthreads();

  const float factors[2] = {p.scale * p.keep_scale, p.keep_scale};
  Accumulator dq[1] = {};
#pragma unroll 1
  for (int keys = 0; keys < p.key_tiles; ++keys) {
    shared.landed[keys].wait(0);
    Operand weights = {}, d_scores = {};
    if (keys < seen) {
      Accumulator x, dx;
      begin_products();
      multiply_transposed<T>(x, q[tile], k[keys]);
      multiply_transposed<T>(dx, d_out[tile], v[keys]);
      end_products();
      await_products(x, dx);
      scores.forbid(x);
      Accumulator kept;
#pragma unroll
      for (int i = 0; i < 32; ++i)
        kept.at[i] = x.at[i] = power_of_2(x.at[i] * p.log2_scale - log_sums[x.half_of(i)]);
      if (kDropout) shared.tags[keys].apply(kept, query_tags, p.threshold);
#pragma unroll
      for (int i = 0; i < 32; ++i)
        dx.at[i] = kept.at[i] * dx.at[i] - x.at[i] * offsets[x.half_of(i)];
      weights = rounded<T>(kept), d_scores = rounded<T>(dx);
      begin_products(d_scores, dq);
      multiply_add<T>(dq, d_scores, k[keys]);
      end_products();
      await_products(dq);
    }
    if (keys > 0) __syncthreads();  // the last tile's have been read
    write(shared.of_scores[0][tile], d_scores), write(shared.of_scores[1][tile], weights);
    publish();
    scores = scores_of(keys + 1);
    __syncthreads();

    if (tile / 2 != keys % (kTiles / 2)) continue;
    const int side = tile % 2;
    Accumulator sums[1] = {};
    int queries = 0;
#pragma unroll 1
    do {
      begin_products(sums);
      transposed_multiply<T>(sums[0], shared.of_scores[side][queries],
                             shared.of_queries[side][queries][0], true);
      end_products();
    } while (++queries < p.query_tiles);
    await_products(sums);
    const float factor = side ? factors[1] : factors[0];
    scale_rows(sums, factor, factor);
    store_tile<T>(sums, shared.of_keys[side][keys], side ? a.dv : a.dk, keys, place, tile);
    sum_columns<T>(shared.of_keys[side][keys], a, place.batch, keys,
                   (1 + side) * p.heads + place.head);
  }

  __syncthreads();  // the last dk has read q
  if (tile < p.query_tiles) {
    scale_rows(dq, factors[0], factors[0]);
    store_tile<T>(dq, q[tile], a.dq, tile, place, tile);
    sum_columns<T>(q[tile], a, place.batch, tile, place.head);
  }
  finish_stores();
#endif
}

template <typename T, int kTiles>
void launch_short(const BackwardArguments& a, Address stream) {
  const auto kernel =
      a.p.seed ? attention_short_kernel<T, kTiles, true> : attention_short_kernel<T, kTiles, false>;
  launch<ShortPlan<kTiles>, ShortShared<kTiles>>(kernel, a, a.p.heads, 1, stream);
}

}  // namespace

bool is_short(const Attention& op) {
  return std::max(op.width, op.value_width) <= 64 && op.heads == op.key_heads && !op.changes.any &&
         std::max(op.queries, op.keys) <= kMostTiles * kTile;
}

void short_backward(const BackwardArguments& a, Address stream) {
  dispatch_attention(a.p, [&](auto type, auto) {
    using T = decltype(type);
    std::max(a.p.query_tiles, a.p.key_tiles) <= 2 ? launch_short<T, 2>(a, stream)
                                                  : launch_short<T, kMostTiles>(a, stream);
  });
}

}  // namespace stepgraph::attention
