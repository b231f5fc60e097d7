// What the kernels of attention's backward share.
//
//   weights = softmax(scores), from log_sums      offset = sum(out * d_out) / keep_scale
//   d_scores = weights * (dropout(d_out v^T) - offset)
//   dq = d_scores k * scale * keep_scale
//   dk = d_scores^T q * scale * keep_scale            dv = dropout(weights)^T d_out * keep_scale
//
// Each gradient is summed in a fixed order, so reruns match bit for bit.
//
// Reference: autograd of spelled_out in tests/support/attention.py.
#pragma once

#include "attention/attention_scores.cuh"

namespace stepgraph::attention {

struct BackwardArguments {
  CUtensorMap q, k, v, d_out, dq, dk, dv;
  Problem p;
  AttentionGradients d;
};

// Whether attention_short.cu takes it.
bool is_short(const Attention& op);
void short_backward(const BackwardArguments& arguments, Address stream);

// attention_long.cu takes it if it has room for a relay.
void long_backward(const BackwardArguments& arguments, Address stream);

// Otherwise these two do, in this order.
void queries_backward(const BackwardArguments& arguments, Address stream);
void keys_backward(const BackwardArguments& arguments, Address stream);

// Calls body(i) for the elements of the upper row. i + 2 is that of the key 8 further on.
template <typename Body>
STEPGRAPH_INLINE void for_key_pairs(Body body) {
#pragma unroll
  for (int pair = 0; pair < 16; ++pair) body(pair / 2 * 4 + pair % 2);
}

// What a kernel whose rows are keys must know of a tile of queries.
struct alignas(16) PlainNotes {
  float log_sums[kTile], offsets[kTile];
  unsigned tags[kTile];

  // So that a thread finds those of its columns side by side, four for each 16.
  static STEPGRAPH_INLINE int slot(int row) {
    return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
  }

  // That of the column of a thread's element `i`.
  template <typename T>
  static STEPGRAPH_INLINE T own(const T (&field)[kTile], int i) {
    return load_raw<4>(field + i / 8 * 16 + threadIdx.x % 4 * 4).at[i / 4 % 2 * 2 + i % 2];
  }

  // From the weights and their gradient to the weights that are kept and the scores' gradient.
  STEPGRAPH_INLINE void differentiate(Accumulator& x, Accumulator& dx, bool drops,
                                      unsigned keys_tag, unsigned threshold) const {
    if (drops) {
      for_key_pairs([&](int i) {
        const float upper = x.at[i] * own(offsets, i), lower = x.at[i + 2] * own(offsets, i);
        drop(x.at[i], x.at[i + 2], own(tags, i), keys_tag, threshold);
        dx.at[i] = x.at[i] * dx.at[i] - upper, dx.at[i + 2] = x.at[i + 2] * dx.at[i + 2] - lower;
      });
    } else {
#pragma unroll
      for (int i = 0; i < 32; ++i) dx.at[i] = x.at[i] * (dx.at[i] - own(offsets, i));
    }
  }
};

struct QueryNotes : PlainNotes {
  float bases[kTile];
};

// sum(out * d_out) of a row, by the four threads that share it.
template <typename T, int kPanels>
STEPGRAPH_INLINE float output_product(const BackwardArguments& a, const Place& place, int row) {
  const auto piece = [&](const Heads& x, int column) {
    return load<8>(as<const T>(x.at) + place.batch * x.batch + place.head * x.head +
                   min(row, a.p.queries - 1) * x.position + min(column, a.p.value_width - 8));
  };
  float total = 0;
#pragma unroll
  for (int i = 0; i < 2 * kPanels; ++i) {
    const int column = i * 32 + threadIdx.x % 4 * 8;
    const auto out = piece(a.p.out, column), d_out = piece(a.d.out, column);
    float part = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k) part += out.at[k] * d_out.at[k];
    total += row < a.p.queries && column < a.p.value_width ? part : 0;
  }
  return row_sum(total);
}

// The column sums of a tile of gradients, as its product with ones. `head` counts through q, k, v,
// and `first` is the tile's first column.
template <typename T, int kPanels>
STEPGRAPH_INLINE void sum_columns(const Panel (&tile)[kPanels], const BackwardArguments& a,
                                  int batch, int index, int head, int first = 0) {
  if (!a.d.partials) return;
  Operand ones;
#pragma unroll
  for (unsigned& pair : ones.at) pair = std::is_same_v<T, __half> ? 0x3c003c00 : 0x3f803f80;
  Accumulator sums[kPanels] = {};
  begin_products(ones, sums);
  multiply_add<T>(sums, ones, tile);
  end_products();
  await_products(sums);
  if (own_row() != 0) return;
  const Problem& p = a.p;
  const auto line = (std::int64_t{batch} * p.query_tiles + index) * (p.heads + 2 * p.key_heads);
  float* target = as<float>(a.d.partials) + (line + head) * p.width + first + own_column();
#pragma unroll
  for (int i = 0; i < 8 * kPanels; ++i) {
    const float* pair = sums[i / 8].at + i % 8 * 4;
    if (first + 8 * i < p.width) *reinterpret_cast<float2*>(target + 8 * i) = {pair[0], pair[1]};
  }
}

}  // namespace stepgraph::attention
