// A mask as a map of its tiles, made once and read by every kernel.
//
// Each tile has a code. Where only some of its keys are allowed, they are bits: one word for all
// its queries (padding, holes), or a slot with a word for each query and one for each key
// (diagonals, the edges of windows and documents). A tile of queries has only a few slots, so that
// they take memory in proportion to the length. Further tiles are computed where they are met.
//
// For each of the three kernels, the map also lists the tiles that a block must visit, and orders
// the blocks by that number, the busiest first.
#pragma once

#include "attention/attention.h"
#include "common/common.cuh"

namespace stepgraph::attention {

constexpr int kTile = kAttentionTile;

using Word = std::uint64_t;

// kStored is followed by a code for each further slot, unless every tile has one.
enum Code : unsigned { kSkipped, kWhole, kShared, kComputed, kStored };

enum Kernel { kForward, kQueries, kKeys };

struct alignas(8) Visit {
  int tile;        // of the side that streams past
  unsigned codes;  // a byte for each tile that the block owns
};

struct alignas(8) Turn {
  int block, visits;
};

struct TileMap : AttentionMask {
  explicit TileMap(const AttentionMask& mask)
      : AttentionMask(mask),
        query_tiles(ceil_div(queries, kTile)),
        key_tiles(ceil_div(keys, kTile)) {}

  int query_tiles, key_tiles;

  __device__ int matrix_of(int batch, int head) const {
    return (batches > 1 ? batch : 0) * heads + (heads > 1 ? head : 0);
  }
  __device__ std::int64_t index_of(int matrix, int query_tile, int key_tile) const {
    return (std::int64_t{matrix} * query_tiles + query_tile) * key_tiles + key_tile;
  }
  __device__ Word* slot_of(int matrix, int query_tile, int key_tile, unsigned code) const {
    const int slot = slots >= key_tiles ? key_tile : code - kStored;
    const auto line = std::int64_t{matrix} * query_tiles + query_tile;
    return as<Word>(stored) + (line * slots + slot) * 2 * kTile;
  }
  __device__ Visit* visits_of(int matrix, Kernel kernel, int block) const {
    return as<Visit>(visits) + std::int64_t{matrix * 3 + kernel} * query_tiles * key_tiles +
           std::int64_t{block} * (kernel == kKeys ? query_tiles : key_tiles);
  }
  __device__ Turn* turns_of(int matrix, Kernel kernel) const {
    return as<Turn>(turns) + std::int64_t{matrix * 3 + kernel} * 2 * (query_tiles + key_tiles);
  }
  __device__ const std::int64_t* bounds_of(int term, int side, int matrix) const {
    return as<const std::int64_t>(ranges) +
           (std::int64_t{term * 2 + side} * batches * heads + matrix) * queries;
  }
  __device__ const std::int64_t* labels_of(int term, int matrix) const {
    return as<const std::int64_t>(labels) + (std::int64_t{term} * batches * heads + matrix) * keys;
  }

  // What the ranges allow between one position, a query unless kTransposed, and kCount of the other
  // side: the bit `column(i)` stands for `first + column(i)`. Past its end, a side repeats its
  // last.
  template <bool kTransposed, int kCount, typename Column>
  __device__ __forceinline__ Word evaluate(int matrix, int own, int first, Column column) const {
    Word any = 0;
#pragma unroll 1
    for (int alternative = 0; alternative < alternatives; ++alternative) {
      Word all = ~0ull;
#pragma unroll 1
      for (int term = alternative * terms; term < (alternative + 1) * terms; ++term) {
        const std::int64_t *lowest = bounds_of(term, 0, matrix),
                           *highest = bounds_of(term, 1, matrix);
        const std::int64_t* of_keys = labels_of(term, matrix);
        Word inside = 0;
#pragma unroll(kCount == kTile ? 16 : 2)  // the attention kernels have few registers to spare
        for (int i = 0; i < kCount; ++i) {
          const int query = min(kTransposed ? first + column(i) : own, queries - 1);
          const auto label = of_keys[min(kTransposed ? own : first + column(i), keys - 1)];
          inside |= Word((lowest[query] <= label) & (label <= highest[query])) << column(i);
        }
        all &= inside;
      }
      any |= all;
    }
    return any;
  }

  // Likewise for a whole tile, what lies neither in the future nor past the last key.
  template <bool kTransposed>
  __device__ __forceinline__ Word reachable(int own, int first) const {
    if (kTransposed) return own >= keys ? 0 : causal ? ~lowest_bits(own - first) : ~0ull;
    return lowest_bits((causal ? min(own + 1, keys) : keys) - first);
  }

  static __device__ __forceinline__ Word lowest_bits(int count) {
    return count >= kTile ? ~0ull : (1ull << max(count, 0)) - 1;
  }
};

}  // namespace stepgraph::attention
