// The second kernel of attention's backward: dk and dv. Its matrices are transposed: rows are keys.
//
// A block owns a tile of keys. It goes through the queries from the last tile back, and for each
// through the heads that share these keys. Both gradients of a head wider than 128 do not fit a
// group's registers, so there two groups share the work: one computes the weights and dv, and hands
// the weights to the other, which computes dk.
#include "attention/attention_backward.cuh"

namespace stepgraph::attention {
namespace {

template <typename Form, typename Plan = typename Form::Keys>
struct KeysShared {
  Panel own[2][Form::kPanels];                      // k and v
  Panel streamed[Plan::kStages][2][Form::kPanels];  // q and d_out
  QueryNotes notes[Plan::kStages];
  StagedBias<Form> bias[Plan::kStages];
  // Only with two groups.
  float4 handed[Plan::kStages][8][Plan::kGroups > 1 ? kGroupThreads : 1];
  Barrier handed_over[Plan::kStages];
  Ring<Plan> ring;
};

// A block's tile, and its way through the queries.
struct KeyWork {
  int tile, count;  // of the tiles of queries
  int members;      // the heads whose gradients it sums
  const Visit* visits;

  struct Cursor {
    int index, member;
  };

  STEPGRAPH_INLINE KeyWork(const Problem& p, const Place& place, int splits)
      : members(p.sharing / splits) {
    if (p.map.codes) {
      const int matrix = p.map.matrix_of(place.batch, place.head);
      const Turn turn = p.map.turns_of(matrix, kKeys)[place.turn];
      tile = agreed(turn.block), count = agreed(turn.visits);
      visits = p.map.visits_of(matrix, kKeys, tile);
    } else {
      tile = place.turn, count = max(p.query_tiles - (p.map.causal ? tile : 0), 0);
      visits = nullptr;
    }
  }

  STEPGRAPH_INLINE void advance(Cursor& at) const {
    if (++at.member == members) at.member = 0, ++at.index;
  }

  STEPGRAPH_INLINE Visit visit(const Problem& p, int index) const {
    if (index >= count) return {0, kWhole};
    if (p.map.codes) return {agreed(visits[index].tile), unsigned(agreed(visits[index].codes))};
    return {p.query_tiles - 1 - index, code_without_map(p, p.query_tiles - 1 - index, tile)};
  }
};

template <bool kChanged>
STEPGRAPH_INLINE void weigh(Accumulator& x, const Problem& p, const QueryNotes& notes) {
#pragma unroll
  for (int i = 0; i < 32; ++i)
    x.at[i] =
        weight_of<kChanged>(p, x.at[i], notes.own(notes.bases, i), notes.own(notes.log_sums, i));
}

template <typename T, typename Form, typename Plan = typename Form::Keys>
__global__ void __launch_bounds__(Plan::kThreads, Plan::kBlocks)
    attention_keys_kernel(const __grid_constant__ BackwardArguments a) {
#if STEPGRAPH_HOPPER
  constexpr bool kChanged = Form::kChanged, kPaired = Plan::kGroups > 1;
  auto& shared = shared_memory<KeysShared<Form>>();
  auto& ring = shared.ring;
  const Problem& p = a.p;
  const Place place(p.key_heads * a.d.splits);
  await_earlier_kernels();
  if (place.batch >= p.batches) return;
  const KeyWork work(p, place, a.d.splits);
  const int warp = own_warp(), group = kPaired ? warp / 4 : 0;
  const int tile = work.tile, steps = work.count * work.members;
  const int first_head = place.head * work.members;
  const bool loads = warp == Plan::kThreads / 32 - 1;
  const BiasTiles& bias = a.d.transposed_bias;

  KeyWork::Cursor loading{}, current{};
  const auto fill = [&](int step, Barrier& landed) {
    const int queries = work.visit(p, loading.index).tile;
    if (elected()) {
      const int stage = ring.stage(step), head = first_head + loading.member;
      const auto line = std::int64_t{place.batch * p.heads + head} * p.query_tiles + queries;
      landed.arrive_expecting(sizeof(shared.streamed[0]) + sizeof(QueryNotes) +
                              shared.bias[stage].bytes(bias));
      shared.bias[stage].load(bias, tile_of(bias, place.batch, head, queries, tile), landed);
      load_tile(shared.streamed[stage][0], a.q, queries, head, place.batch, landed);
      load_tile(shared.streamed[stage][1], a.d_out, queries, head, place.batch, landed);
      start_load(shared.notes[stage], as<const QueryNotes>(a.d.scratch) + line, landed);
    }
    work.advance(loading);
  };

  if (kPaired && threadIdx.x == 0)
    for (Barrier& barrier : shared.handed_over) barrier.start(kGroupThreads);
  ring.start();
  if (loads) {
    if (elected()) {
      const int head = unsigned(place.head) / a.d.splits;
      ring.own_tiles.arrive_expecting(sizeof(shared.own));
      load_tile(shared.own[0], a.k, tile, head, place.batch, ring.own_tiles);
      load_tile(shared.own[1], a.v, tile, head, place.batch, ring.own_tiles);
    }
    ring.prime(steps, fill);
  }
  const auto tag_for = [&](int member) {
    const Tags tags(Form::drops(p) ? p.seed : 0, place.index * work.members + member);
    return tags.of_keys(tile * kTile + own_row());
  };
  unsigned keys_tag = tag_for(0);
  const auto scores_at = [&](KeyWork::Cursor at) {
    const auto [query_tile, code] = work.visit(p, at.index);
    return Scores<T, Form, true>(p, place.batch, first_head + at.member, query_tile, tile,
                                 group == 0 ? code : kWhole);
  };
  auto scores = scores_at(current);
  ring.own_tiles.wait(0);

  Accumulator sums[kPaired ? 1 : 2][Form::kPanels] = {};  // dv and dk, or this group's
  for (int step = 0; step < steps; ++step) {
    const int stage = ring.stage(step);
    const QueryNotes& notes = shared.notes[stage];
    Accumulator x, dx;
    ring.acquire(step);
    begin_products();
    multiply_transposed<T>(x, shared.own[group], shared.streamed[stage][group]);
    end_products();
    if constexpr (!kPaired) {
      multiply_transposed<T>(dx, shared.own[1], shared.streamed[stage][1]);
      end_products();
    }
    if (loads) ring.refill(step, steps, fill);
    if (Form::drops(p) && work.members > 1) keys_tag = tag_for(current.member);

    const auto drop_from = [&](Accumulator& y) {
      if (!Form::drops(p)) return;
      for_key_pairs([&](int i) {
        drop(y.at[i], y.at[i + 2], notes.own(notes.tags, i), keys_tag, p.threshold);
      });
    };
    const auto centre = [&](Accumulator& y) {
      drop_from(y);
#pragma unroll
      for (int i = 0; i < 32; ++i) y.at[i] -= notes.own(notes.offsets, i);
    };
    const auto weigh_both = [&] {
      scores.finish(p, x, bias, shared.bias[stage], &dx);
      weigh<kChanged>(x, p, notes);
#pragma unroll
      for (int i = 0; i < 32; ++i) dx.at[i] *= x.at[i];
      scores.stop_where(p, p.changes.fill_replaces_product, dx);
    };

    if constexpr (kPaired) {
      auto& handed = shared.handed[stage];
      const int thread = threadIdx.x % kGroupThreads;
      await_products(x);
      if (group == 0) {
#pragma unroll
        for (float& factor : dx.at) factor = 1;
        weigh_both();
#pragma unroll
        for (int i = 0; i < 32; i += 4)
          handed[i / 4][thread] = {dx.at[i], dx.at[i + 1], dx.at[i + 2], dx.at[i + 3]};
        shared.handed_over[stage].arrive();
        drop_from(x);
      } else {
        centre(x);
        shared.handed_over[stage].wait(step / Plan::kStages);
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
          const float4 by = handed[i / 4][thread];
          x.at[i] *= by.x, x.at[i + 1] *= by.y, x.at[i + 2] *= by.z, x.at[i + 3] *= by.w;
        }
      }
    } else {
      await_products<kChanged ? 0 : 1>(x);
      if (kChanged) pin(dx);
      if (kChanged && p.changes.cap != 0) {  // its slope has no registers to wait in
        centre(dx);
        weigh_both();
        drop_from(x);
      } else {
        scores.finish(p, x, bias, shared.bias[stage]);
        weigh<kChanged>(x, p, notes);
        if (!kChanged) await_products(dx);
        notes.differentiate(x, dx, Form::drops(p), keys_tag, p.threshold);
        scores.stop_where(p, p.changes.fill_replaces_product, dx);
      }
    }

    Operand first = rounded<T>(x);
    if constexpr (kPaired) {
      begin_products(first, sums);
      multiply_add<T>(sums[0], first, shared.streamed[stage][1 - group]);
    } else {
      Operand second = rounded<T>(dx);
      begin_products(first, second, sums);
      multiply_add<T>(sums[0], first, shared.streamed[stage][1]);
      multiply_add<T>(sums[1], second, shared.streamed[stage][0]);
    }
    end_products();
    work.advance(current);
    scores = scores_at(current);
    await_products(sums);
    ring.release(step);
  }

  // Each result leaves through a tile that only its own group has read.
#pragma unroll
  for (int i = 0; i < (kPaired ? 1 : 2); ++i) {
    const bool of_keys = group + i;
    const float factor = of_keys ? p.scale * p.keep_scale : p.keep_scale;
    scale_rows(sums[i], factor, factor);
    store_tile<T>(sums[i], shared.own[of_keys], of_keys ? a.dk : a.dv, tile, place, group);
  }
#pragma unroll
  for (int i = 0; i < (kPaired ? 1 : 2); ++i) {
    const bool of_keys = group + i;
    sum_columns<T>(shared.own[of_keys], a, place.batch, tile,
                   p.heads + !of_keys * p.key_heads + place.head);
  }
  finish_stores();
#endif
}

}  // namespace

void keys_backward(const BackwardArguments& a, Address stream) {
  dispatch_attention(a.p, [&](auto type, auto form) {
    using Form = decltype(form);
    static_assert(sizeof(KeysShared<Form>) <= 227 << 10);
    launch<typename Form::Keys, KeysShared<Form>>(attention_keys_kernel<decltype(type), Form>, a,
                                                  a.p.key_heads * a.d.splits, a.p.key_tiles,
                                                  stream);
  });
}

}  // namespace stepgraph::attention
