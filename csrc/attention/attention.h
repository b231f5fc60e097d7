// The host interface of the attention kernels. All but map_attention_tiles need Hopper (compute
// capability 9.0).
#pragma once

#include <array>

#include "common/api.h"

namespace stepgraph {

constexpr int kAttentionTile = 64;  // queries and keys are taken this many at a time
constexpr int kMostMaskTerms = 32;  // alternatives * terms
constexpr int kMostDropped = 63488;

// A tensor [batch][head][position][width], with strides in elements. The last stride is 1; the
// others, and the address, are multiples of 16 bytes.
struct Heads {
  Address at;
  std::int64_t batch, head, position;
};

// Which keys each query may see: a matrix for each of `batches` and `heads`, broadcast where either
// is 1. Unless a dense mask is given, a key is allowed if, in all terms of some alternative, its
// label lies in the query's range.
struct AttentionMask {
  int batches, heads, queries, keys;
  bool causal;  // forbids later keys too
  int alternatives, terms;
  Address ranges;  // int64 [alternative][term][lowest, highest][matrix][query]
  Address labels;  // int64 [alternative][term][matrix][key]

  // The map of tiles, which attention_mask.cuh describes. Without `codes` there is none, and only
  // `causal` forbids.
  int slots;       // with a dense mask, one for each tile of keys
  Address codes;   // uint8 [matrix][query tile][key tile]
  Address shared;  // int64 [matrix][query tile][key tile]
  Address stored;  // int64 [matrix][query tile][slot][2][kAttentionTile]
  Address visits;  // int64 [matrix][3][query tiles * key tiles]
  Address turns;   // int64 [matrix][3][2][query tiles + key tiles]
};

// A boolean tensor [batch][head][query][key], or none.
struct DenseMask {
  Address at;
  std::int64_t batch, head, query, key;
};

// For the forward, the queries' gradient and the keys': how many tiles a block owns.
using TilesOfBlocks = std::array<int, 3>;

// A bias on the scores, cut into tiles whose elements lie as a group's threads hold them:
// [sixteen columns][thread][8]. Strides are in tiles, and 0 where it is broadcast.
struct BiasTiles {
  Address at;
  bool wide;         // fp32, and not the heads' dtype
  unsigned batches;  // after so many it repeats
  std::int64_t batch, head, query, key;
};

// What makes scores more than a scaled product. attention_scores.cuh has the formula.
struct ScoreChanges {
  bool any;  // if not, the rest is ignored; heads wider than 128 need it for dropout
  BiasTiles bias;
  float cap;  // 0 for none
  float fill;
  bool fill_replaces_product, fill_replaces_bias;
  Address sinks;  // fp32 [head], or 0
};

// out = dropout(softmax(scale * q k^T, over the keys that are allowed)) v
struct Attention {
  Heads q, k, v, out;
  Dtype dtype;  // f16 or bf16
  int batches, heads, key_heads, queries, keys, width, value_width;
  float scale;  // positive
  AttentionMask mask;
  ScoreChanges changes;
  Address seed;  // one int64, or 0 for no dropout
  int dropped;   // of every 65536 weights; at most kMostDropped
  // fp32 [batch][head][queries, in whole tiles], which the forward writes: log2 of the softmax's
  // denominator. With changes, that is taken after subtracting `bases` from the scores.
  Address log_sums, bases;
};

struct AttentionGradients {
  Heads q, k, v;  // written
  Heads out;      // read
  // k and v have this many heads for each of theirs, which the caller adds up. It divides the heads
  // that share a key, and is all of them if each head has its own mask.
  int splits;
  Address scratch;  // four times the size of log_sums
  // If present, one kernel computes all gradients, and sums dq here. There is then no map of tiles,
  // scores are plain, and heads are at most 128 wide, or 64 with dropout. For each tile of queries
  // and each 64 columns of its head it has 4097 words of 32 bits, and then one more.
  Address relay;
  // If present, it gets partial sums of the gradients of q, k and v over batch and position. There
  // are then as many queries as keys, equal widths and no splits.
  Address partials;           // fp32 [batch][tile][heads + 2 * key_heads][width]
  BiasTiles transposed_bias;  // the bias again, from tiles whose rows are keys
  // If present, it gets the bias's gradient, over 1 / (1 - p). There is
  // then no cap.
  Address bias;  // the heads' dtype, [batch][head][query tile][key tile], as in BiasTiles
};

// An fp16 number, twice: see attention_dropout.cuh.
unsigned attention_dropout_threshold(int dropped);
TilesOfBlocks attention_tiles_of_blocks(int width, bool changed);

// Fills the mask's map. Tiles with no key allowed are skipped, except all of them if the device's
// boolean `visit_all` is true, and with `visit_empty_rows` those of queries that may see nothing.
void map_attention_tiles(const AttentionMask& mask, DenseMask dense, TilesOfBlocks tiles,
                         bool visit_empty_rows, Address visit_all, Address stream);
void attention_forward(const Attention& op, Address stream);
void attention_backward(const Attention& op, const AttentionGradients& gradients, Address stream);

}  // namespace stepgraph
