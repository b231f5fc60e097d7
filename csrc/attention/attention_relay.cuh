// How the blocks of attention_long.cu share out the keys, and add up dq in a fixed order.
//
// A job is a few tiles of keys of one head, with all the tiles of queries that see them. Blocks
// take jobs by drawing tickets. The jobs that visit a tile of queries add to its dq in the order of
// their tickets, each once a counter says that the one before it has finished: the first stores its
// part in fp32, the next ones add theirs in the L2 cache, and the last rounds the sum.
//
// A job thus waits only for lower tickets, which running blocks hold. So no number of resident
// blocks can deadlock. And since the longest jobs go first, and all start from the last queries, a
// job follows the one before it at a distance, and hardly waits at all.
#pragma once

#include "attention/attention_backward.cuh"

namespace stepgraph::attention {

// A panel in fp32, as a group's threads hold it.
struct PanelSum {
  float4 pieces[8][kGroupThreads];

  // Of the thread's elements from `i` on.
  STEPGRAPH_INLINE float4& own(int i) { return pieces[i / 4][threadIdx.x % kGroupThreads]; }
};

struct Relay {
  PanelSum* sums;      // [batch][head][query tile][panel]
  unsigned* counters;  // [batch][head][query tile]: how many jobs have added to each
  unsigned* tickets;   // how many are drawn
  int turns;           // jobs for each head of dk and dv
  int lot;             // so many heads take their turn 0 before any of them takes its turn 1
  int members;         // the heads of queries for each of dk and dv
};

// What a job does in one step: a tile of queries of one head.
struct Stop {
  int tile, head;
  int seen;  // how many of the job's tiles of keys these queries see; more if later jobs follow
};

template <int kGroups>
struct Job {
  int batch, head;  // of dk and dv
  int turn;         // its keys begin at the tile turn * kGroups
  int count;        // of the tiles of queries; negative if no job is left

  static STEPGRAPH_INLINE Job draw(const BackwardArguments& a, const Relay& relay) {
    const Problem& p = a.p;
    const unsigned ticket = agreed(threadIdx.x % 32 == 0 ? atomicAdd(relay.tickets, 1) : 0);
    const unsigned heads = p.key_heads * a.d.splits, all = p.batches * heads;
    if (ticket >= all * relay.turns) return {0, 0, 0, -1};
    const unsigned first = ticket / (relay.lot * relay.turns) * relay.lot;
    const unsigned within = ticket - first * relay.turns, lot = min(relay.lot, all - first);
    const int turn = within / lot, index = first + within % lot;
    const int count = max(p.query_tiles - (p.map.causal ? turn * kGroups : 0), 0);
    return {int(index / heads), int(index % heads), turn, count};
  }

  STEPGRAPH_INLINE Job agreed_on() const {
    return {agreed(batch), agreed(head), agreed(turn), agreed(count)};
  }

  // Calls body(Stop) for each step.
  template <typename Body>
  STEPGRAPH_INLINE void walk(const Problem& p, const Relay& relay, Body body) const {
#pragma unroll 1
    for (int tile = p.query_tiles - 1; tile >= p.query_tiles - count; --tile) {
#pragma unroll 1
      for (int member = head * relay.members; member < (head + 1) * relay.members; ++member)
        body(Stop{tile, member, visible_tiles(p, tile) - turn * kGroups});
    }
  }

  static STEPGRAPH_INLINE bool is_last_at(Stop stop) { return stop.seen <= kGroups; }

  // Counts the tiles of queries of all heads.
  STEPGRAPH_INLINE std::int64_t line_of(const Problem& p, Stop stop) const {
    return std::int64_t{batch * p.heads + stop.head} * p.query_tiles + stop.tile;
  }
};

STEPGRAPH_INLINE void await_count(const unsigned* counter, unsigned count) {
  for (unsigned found = 0; found != count;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(found) : "l"(counter) : "memory");
}

STEPGRAPH_INLINE void raise_count(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

STEPGRAPH_INLINE void add_to(float4& target, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&target), "f"(x.x), "f"(x.y),
               "f"(x.z), "f"(x.w)
               : "memory");
}

}  // namespace stepgraph::attention
