// Attention's dropout, which each kernel derives anew from one seed.
//
// Every query of a head has a random 32-bit tag, and so has every pair of keys k and k + 8. The two
// halves of the tags' 64-bit product, xored, give each key of the pair 16 bits. Read as an fp16
// number, they drop the weight if they are below a threshold. So two decisions cost a multiply, an
// xor and one paired comparison, and one thread holds both whether scores are transposed or not.
//
// Reference: kept_weights in tests/support/attention.py.
#pragma once

#include "common/random.cuh"
#include "sm90/hopper.cuh"

namespace stepgraph::attention {

// The fp16 number that `count` bit patterns are below, twice. NaNs are below nothing, and the two
// zeros are equal, so the one count that would part them is taken as the next.
inline unsigned threshold_for(int count) {
  constexpr int kNegative = 0x7c00;  // from -inf up to, but without, -0
  const unsigned bits = count <= kNegative ? 0xfc00 - count : std::max(count - kNegative - 1, 1);
  return bits * 0x10001u;
}

class Tags {
 public:
  STEPGRAPH_INLINE Tags(Address seed, int head)
      : first_(seed ? *as<const std::uint64_t>(seed) + (std::uint64_t(head) << 32) : 0) {}
  STEPGRAPH_INLINE unsigned of_query(int query) const { return mixed(2u * query); }
  STEPGRAPH_INLINE unsigned of_keys(int first_key) const { return mixed(2u * first_key + 1); }

 private:
  STEPGRAPH_INLINE unsigned mixed(unsigned position) const {
    return mixed_high(first_ + position) >> 32;
  }

  std::uint64_t first_;
};

// Zeroes what is dropped of the values at a pair of keys.
STEPGRAPH_INLINE void drop(float& first, float& second, unsigned query_tag, unsigned keys_tag,
                           unsigned threshold) {
  asm("{.reg .b64 product; .reg .b32 low, high; .reg .pred p, q;"
      "mul.wide.u32 product, %2, %3; mov.b64 {low, high}, product; xor.b32 low, low, high;"
      "setp.lt.f16x2 p|q, low, %4; selp.f32 %0, 0.0, %0, p; selp.f32 %1, 0.0, %1, q;}"
      : "+f"(first), "+f"(second)
      : "r"(query_tag), "r"(keys_tag), "r"(threshold));
}

// The tags of a tile's 32 pairs of keys, in the order in which threads need them.
struct KeyTags {
  Pack<unsigned, 8> of_thread[4];

  // One warp calls this.
  STEPGRAPH_INLINE void fill(const Tags& tags, int first_key) {
    const int thread = threadIdx.x % 32 / 8, i = threadIdx.x % 8;
    of_thread[thread].at[i] = tags.of_keys(first_key + i / 2 * 16 + thread * 2 + i % 2);
  }

  // For a matrix whose rows are queries.
  STEPGRAPH_INLINE void apply(hopper::Accumulator& x, const unsigned (&query_tags)[2],
                              unsigned threshold) const {
    const auto own = of_thread[threadIdx.x % 4];
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
      const int i = pair / 4 * 8 + pair % 4;
      drop(x.at[i], x.at[i + 4], query_tags[x.half_of(i)], own.at[pair / 4 * 2 + i % 2], threshold);
    }
  }
};

}  // namespace stepgraph::attention
