// Random bits that any thread can derive from a seed and a position.
//
// Reference: draw_octets in tests/support/dropout.py.
#pragma once

#include "common/common.cuh"

namespace stepgraph {

// SplitMix64 (Steele, Lea and Flood, 2014) at this position of its stream, before the last step,
// which only improves the low half.
__device__ __forceinline__ std::uint64_t mixed_high(std::uint64_t position) {
  std::uint64_t x = position * 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  return (x ^ x >> 27) * 0x94d049bb133111ebull;
}

__device__ __forceinline__ std::uint64_t split_mix(std::uint64_t position) {
  const std::uint64_t x = mixed_high(position);
  return x ^ x >> 31;
}

// A bit for each of 8 elements, set if it is kept: its 15 random bits are at least `threshold`.
__device__ __forceinline__ unsigned draw_octet(Address seed, std::int64_t index,
                                               unsigned threshold) {
  const std::uint64_t even = (*as<const std::uint64_t>(seed) + index) * 2;
  const std::uint64_t draws[] = {split_mix(even), split_mix(even + 1)};
  unsigned kept = 0;
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    kept |= (static_cast<unsigned>(draws[k / 4] >> k % 4 * 15 & 0x7fff) >= threshold) << k;
  }
  return kept;
}

}  // namespace stepgraph
