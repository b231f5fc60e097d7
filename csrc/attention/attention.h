// The host interface of the attention kernels, which run on Hopper (compute capability 9.0) alone.
#pragma once

#include "common/api.h"

namespace stepgraph {

constexpr int kAttentionTile = 64;  // queries and keys are taken this many at a time

// A tensor [batch][head][position][width], with strides in elements. The last stride is 1; the
// others, and the address, are multiples of 16 bytes.
struct Heads {
  Address at;
  std::int64_t batch, head, position;
};

// A boolean tensor [batches][heads][query][key]. It is broadcast where batches or heads is 1.
struct BooleanMask {
  Address at;
  int batches, heads;
  std::int64_t batch, head, query, key;
};

// out = dropout(softmax(scale * q k^T, over the keys that are allowed)) v
struct Attention {
  Heads q, k, v, out;
  Dtype dtype;  // f16 or bf16
  int batches, heads, key_heads, queries, keys, width;
  float scale;  // positive
  bool causal;
  Address mask;  // from pack_attention_mask, or 0
  int mask_batches, mask_heads;
  Address seed;      // one int64, or 0 for no dropout
  int dropped;       // of every 65536 weights; at most kMostDropped
  Address log_sums;  // fp32 [batch][head][queries, in whole tiles]: the forward writes it
};

constexpr int kMostDropped = 63488;

struct AttentionGradients {
  Heads q, k, v;    // written
  Heads out;        // read
  Address scratch;  // three times the size of log_sums
  // If present, it gets partial sums of the gradients of q, k and v over batch and position. There
  // are then as many queries as keys.
  Address partials;  // fp32 [batch][tile][heads + 2 * key_heads][width]
};

// `words` is int64 [batches][heads][query tiles][key tiles][2][kAttentionTile].
void pack_attention_mask(BooleanMask mask, int queries, int keys, Address words, Address stream);
void attention_forward(const Attention& op, Address stream);
void attention_backward(const Attention& op, const AttentionGradients& gradients, Address stream);

}  // namespace stepgraph
