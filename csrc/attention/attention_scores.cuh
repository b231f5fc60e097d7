// From a tile of products q k^T to its scores. Rows are queries, or keys if kTransposed.
//
// Plain scores are the products, and -inf where forbidden; the scale joins the exponent later.
// Changed scores are
//
//   product = scale * q k^T, or cap * tanh(scale * q k^T / cap)
//   score   = product + bias                  where allowed
//             product + bias + fill           where not, without the terms that the fill replaces
//
// A fill or a bias may be as large as fp32 allows, and then swallows all that is added to it. So a
// row's base is subtracted before anything else is done, and is not merged with its sum's
// logarithm.
#pragma once

#include "attention/attention.cuh"

namespace stepgraph::attention {

constexpr float kLog2E = M_LOG2E;

// A bit for each of a thread's elements of a tile.
struct Bits {
  unsigned word;

  static STEPGRAPH_INLINE Bits all() { return {~0u}; }

  // From the words of the thread's two rows.
  static STEPGRAPH_INLINE Bits of_words(Word upper, Word lower) {
    constexpr Word kPairs = 0x0303030303030303;
    const Word both = (upper >> own_column() & kPairs) | (lower >> own_column() & kPairs) << 2;
    return {unsigned(both) | unsigned(both >> 32) << 4};
  }

  template <typename WordOf>
  static STEPGRAPH_INLINE Bits of_rows(WordOf word_of) {
    return of_words(word_of(own_row()), word_of(own_row() + 8));
  }

  STEPGRAPH_INLINE bool operator[](int i) const {
    return word & 1u << (i / 4 % 4 * 8 + i / 16 * 4 + i % 4);
  }

  STEPGRAPH_INLINE void fill_others(Accumulator& x, float value) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) x.at[i] = (*this)[i] ? x.at[i] : value;
  }
};

template <typename T, typename Form, bool kTransposed>
class Scores {
  static constexpr bool kChanged = Form::kChanged;

 public:
  // Kernels make this while the last product of the step before runs: its loads then cost no time,
  // and need no registers beside those of the scores.
  STEPGRAPH_INLINE Scores(const Problem& p, int batch, int head, int query_tile, int key_tile,
                          unsigned code)
      : batch_(batch),
        head_(head),
        query_tile_(query_tile),
        key_tile_(key_tile),
        code_(code),
        allowed_(Bits::all()) {
    if (__builtin_expect(code != kWhole, false)) allowed_ = look_up(p);
  }

  STEPGRAPH_INLINE bool skipped() const { return code_ == kSkipped; }
  STEPGRAPH_INLINE int key_tile() const { return key_tile_; }

  // Turns products into plain scores.
  STEPGRAPH_INLINE void forbid(Accumulator& x) const {
    if (partial()) allowed_.fill_others(x, -INFINITY);
  }

  // Turns products into scores. What is in `gradient`, if given, is multiplied by the cap's slope.
  STEPGRAPH_INLINE void finish(const Problem& p, Accumulator& x, const BiasTiles& bias,
                               const StagedBias<Form>& staged,
                               Accumulator* gradient = nullptr) const {
    if constexpr (!kChanged) return forbid(x);
    const bool capped = p.changes.cap != 0;
    if (capped) cap(p, x, gradient);
    if (partial() && p.changes.fill_replaces_product) allowed_.fill_others(x, 0);
    const float factor = capped ? p.changes.cap : p.scale;
    const Bits kept = p.changes.fill_replaces_bias ? allowed_ : Bits::all();
    const auto add = [&](auto* tile, Bits bits) {
#pragma unroll
      for (int i = 0; i < 32; i += 8) {
        const auto values = load<8>(tile + i * kGroupThreads + threadIdx.x % kGroupThreads * 8);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          x.at[i + j] = fmaf(x.at[i + j], factor, bits[i + j] ? values.at[j] : 0);
      }
    };
    const auto first =
        tile_of(bias, batch_, head_, min(query_tile_, p.query_tiles - 1), key_tile_) * kTile *
        kTile;
    const T* narrow =
        Form::kStagesBias ? reinterpret_cast<const T*>(&staged) : as<const T>(bias.at) + first;
    if (!bias.at) {
#pragma unroll
      for (float& value : x.at) value = __fmul_rn(value, factor);
    } else if (bias.wide) {
      add(as<const float>(bias.at) + first, kept);
    } else if (partial()) {
      add(narrow, kept);
    } else {
      add(narrow, Bits::all());
    }
    if (partial()) add_fill(p, x);
  }

  // From the scores' gradient to that of the products, or of the bias.
  STEPGRAPH_INLINE void stop_where(const Problem& p, bool replaced, Accumulator& gradient) const {
    if (kChanged && partial() && replaced && p.changes.fill > -INFINITY)
      allowed_.fill_others(gradient, 0);
  }

 private:
  STEPGRAPH_INLINE bool partial() const { return code_ != kWhole; }
  STEPGRAPH_INLINE int own_first() const { return (kTransposed ? key_tile_ : query_tile_) * kTile; }
  STEPGRAPH_INLINE int other_first() const {
    return (kTransposed ? query_tile_ : key_tile_) * kTile;
  }

  STEPGRAPH_INLINE Bits look_up(const Problem& p) const {
    const TileMap& map = p.map;
    const auto reachable = [&](int row) {
      return map.reachable<kTransposed>(own_first() + row, other_first());
    };
    if (!map.codes) return Bits::of_rows(reachable);
    const int matrix = map.matrix_of(batch_, head_);
    if (code_ >= kStored) {
      const Word* words = map.slot_of(matrix, query_tile_, key_tile_, code_) + kTransposed * kTile;
      return Bits::of_rows([&](int row) { return words[row]; });
    }
    if (code_ == kSkipped) return {0};
    if (__builtin_expect(code_ == kShared, true)) {
      const Word word = as<const Word>(map.shared)[map.index_of(matrix, query_tile_, key_tile_)];
      return Bits::of_rows([&](int row) { return kTransposed ? -(word >> row & 1) : word; });
    }
    Word words[2] = {};
#pragma unroll 1
    for (int row = own_row(); row <= own_row() + 8; row += 8) {
      const auto column = [](int i) { return i / 2 * 8 + i % 2 + own_column(); };
      words[0] = words[1];
      words[1] = reachable(row) &
                 map.evaluate<kTransposed, 16>(matrix, own_first() + row, other_first(), column);
    }
    return Bits::of_words(words[0], words[1]);
  }

  // Without the outer factor.
  static STEPGRAPH_INLINE void cap(const Problem& p, Accumulator& x, Accumulator* gradient) {
    const float inner = __fdividef(p.scale, p.changes.cap);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      asm("tanh.approx.f32 %0, %1;" : "=f"(x.at[i]) : "f"(x.at[i] * inner));
      if (gradient) gradient->at[i] *= 1 - x.at[i] * x.at[i];
    }
  }

  // Keys past the last are no part of the softmax, whatever the fill.
  STEPGRAPH_INLINE void add_fill(const Problem& p, Accumulator& x) const {
#pragma unroll
    for (int i = 0; i < 32; ++i)
      if (!allowed_[i]) x.at[i] += p.changes.fill;
    const int keys = p.keys - key_tile_ * kTile;
    if (keys >= kTile) return;
    const auto present = [&](int row) {
      return kTransposed ? -Word(row < keys) : TileMap::lowest_bits(keys);
    };
    Bits::of_rows(present).fill_others(x, -INFINITY);
  }

  int batch_, head_, query_tile_, key_tile_;
  unsigned code_;
  Bits allowed_;
};

// A score's weight, from what the forward kept of its row.
template <bool kChanged>
STEPGRAPH_INLINE float weight_of(const Problem& p, float score, float base, float log_sum) {
  return power_of_2(kChanged ? (score - base) * kLog2E - log_sum : score * p.log2_scale - log_sum);
}

}  // namespace stepgraph::attention
