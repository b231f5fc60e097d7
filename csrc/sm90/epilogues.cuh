// What the epilogues of matmul.cuh are made of.
//
// An epilogue has `start(tile, place)`, which gives the sums their first values and may fetch
// something, and `finish(tile, place, fetched, writer)`.
#pragma once

#include "sm90/writer.cuh"

namespace stepgraph::matmul {

// Calls body(panel, i, j) for the panel that is i down and j across.
template <int kDown, int kAcross, typename Body>
STEPGRAPH_INLINE void for_panels(Accumulator (&tile)[kDown][kAcross], Body body) {
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) body(tile[i][j], i, j);
  }
}

template <typename T>
STEPGRAPH_INLINE float2 unpacked(unsigned pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

template <typename Tile>
STEPGRAPH_INLINE void start_from_zero(Tile& tile) {
  for_panels(tile, [](Accumulator& panel, int, int) { panel = {}; });
}

// `width` is even. An absent bias is zero.
template <typename P, typename T>
STEPGRAPH_INLINE void start_from_bias(typename P::Tile& tile, const T* bias, int first_column,
                                      int width, Runs runs = {}) {
  if (!bias) return start_from_zero(tile);
#pragma unroll
  for (int eighth = 0; eighth < 8 * P::kAcross; ++eighth) {
    const int column = runs.column_of<P>(first_column, eighth * 8) + own_column();
    const float2 pair =
        unpacked<T>(column < width ? __ldg(reinterpret_cast<const unsigned*>(bias + column)) : 0);
#pragma unroll
    for (int i = 0; i < P::kDown; ++i) {
      float* at = tile[i][eighth / 8].at + eighth % 8 * 4;
      at[0] = at[2] = pair.x, at[1] = at[3] = pair.y;
    }
  }
}

struct Nothing {};

// A rounded tile of the WidePlan. Registers have no addresses, so branches find a strip.
class Held {
 public:
  static constexpr int kStrips = WidePlan::kAcross * kPanelStrips;

  template <typename T>
  STEPGRAPH_INLINE void take(const WidePlan::Tile& tile) {
#pragma unroll
    for (int j = 0; j < WidePlan::kAcross; ++j) {
      const Operand panel = rounded<T>(tile[0][j]);
#pragma unroll
      for (int k = 0; k < 16; ++k) at_[j * kPanelStrips + k / 4].at[k % 4] = panel.at[k];
    }
  }

  // Part number `index`, of parts that have kCount strips which lie kApart from each other.
  template <int kCount = 1, int kApart = 1>
  STEPGRAPH_INLINE Pack<Strip, kCount> get(int index) {
    Pack<Strip, kCount> found;
    find<0, kStrips / kCount>(index, [&](int part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        copy(found.at[i], at_[part * (kApart == 1 ? kCount : 1) + i * kApart]);
    });
    return found;
  }

 private:
  template <int kFirst, int kCount, typename Body>
  static STEPGRAPH_INLINE void find(int index, Body body) {
    if constexpr (kCount == 1) {
      body(kFirst);
    } else {
      constexpr int kHalf = kCount / 2;
      (index & kHalf) ? find<kFirst + kHalf, kHalf>(index, body) : find<kFirst, kHalf>(index, body);
    }
  }

  // Volatile, or the compiler would merge the branches and move the array to memory.
  static STEPGRAPH_INLINE void copy(Strip& target, const Strip& source) {
#pragma unroll
    for (int k = 0; k < 4; ++k)
      asm volatile("mov.b32 %0, %1;" : "=r"(target.at[k]) : "r"(source.at[k]));
  }

  Strip at_[kStrips];
};

// The base of an epilogue that needs only the rounded sums. These take half the registers, so they
// can wait beside the next tile's, and the epilogue runs in slices while those are multiplied.
//
// Besides `start` it has `kSlices` and `slice(index, held, place, writer)`.
struct Trailing {};

// D = the product + bias, or with `adds` D += that.
template <typename T>
struct Store : Trailing {
  static constexpr int kSlices = WidePlan::kAcross;
  const T* bias;
  int width;
  bool adds;

  STEPGRAPH_INLINE void start(WidePlan::Tile& tile, Place place) const {
    start_from_bias<WidePlan>(tile, bias, place.column, width);
  }

  template <typename Writer>
  STEPGRAPH_INLINE void slice(int index, Held& held, Place place, Writer& writer) const {
    const auto strips = held.get<kPanelStrips>(index);
    Operand panel;
#pragma unroll
    for (int k = 0; k < 16; ++k) panel.at[k] = strips.at[k / 4].at[k % 4];
    const int column = place.column + index * kSide;
    adds ? writer.add(panel, place.row, column) : writer.put(panel, place.row, column);
  }
};

}  // namespace stepgraph::matmul
