// The products of attention's tiles.
#pragma once

#include "sm90/hopper.cuh"

namespace stepgraph::attention {

using namespace hopper;

#define STEPGRAPH_8(mode, d, i)                                                              \
  mode(d.at[i]), mode(d.at[i + 1]), mode(d.at[i + 2]), mode(d.at[i + 3]), mode(d.at[i + 4]), \
      mode(d.at[i + 5]), mode(d.at[i + 6]), mode(d.at[i + 7])
#define STEPGRAPH_32(mode, d) \
  STEPGRAPH_8(mode, d, 0), STEPGRAPH_8(mode, d, 8), STEPGRAPH_8(mode, d, 16), STEPGRAPH_8(mode, d, 24)
#define STEPGRAPH_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define STEPGRAPH_30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" STEPGRAPH_TEN(1) STEPGRAPH_TEN(2)
#define STEPGRAPH_N64 " {" STEPGRAPH_30 ",%30,%31}, "
#define STEPGRAPH_N128 \
  " {" STEPGRAPH_30 STEPGRAPH_TEN(3) STEPGRAPH_TEN(4) STEPGRAPH_TEN(5) ",%60,%61,%62,%63}, "
#define STEPGRAPH_WGMMA_AS(types, n, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" types STEPGRAPH_N##n __VA_ARGS__)
#define STEPGRAPH_WGMMA(...)                       \
  if constexpr (std::is_same_v<T, __half>) {       \
    STEPGRAPH_WGMMA_AS(".f16.f16", __VA_ARGS__);   \
  } else {                                         \
    STEPGRAPH_WGMMA_AS(".bf16.bf16", __VA_ARGS__); \
  }
#define STEPGRAPH_STEP(a, step) \
  "r"(a.at[4 * step]), "r"(a.at[4 * step + 1]), "r"(a.at[4 * step + 2]), "r"(a.at[4 * step + 3])

// multiply_add, with half the instructions for two panels.
template <typename T>
STEPGRAPH_INLINE void multiply_add_wide(Accumulator (&d)[2], const Operand& a,
                                        const Panel (&b)[2]) {
  constexpr std::uint64_t kNextPanel = sizeof(Panel) / 16 << 16;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    STEPGRAPH_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                    : STEPGRAPH_32("+f", d[0]), STEPGRAPH_32("+f", d[1])
                    : STEPGRAPH_STEP(a, step), "l"(descriptor(b[0], step * 2048) | kNextPanel))
  }
}

// d = a^T b, or d += a^T b
template <typename T>
STEPGRAPH_INLINE void transposed_multiply(Accumulator& d, const Panel& a, const Panel& b, bool adds) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const auto left = descriptor(a, step * 2048), right = descriptor(b, step * 2048);
    if (step == 0 && !adds) {
      STEPGRAPH_WGMMA(64, "%32, %33, 0, 1, 1, 1, 1;" : STEPGRAPH_32("=f", d) : "l"(left), "l"(right))
    } else {
      STEPGRAPH_WGMMA(64, "%32, %33, 1, 1, 1, 1, 1;" : STEPGRAPH_32("+f", d) : "l"(left), "l"(right))
    }
  }
}

#undef STEPGRAPH_8
#undef STEPGRAPH_32
#undef STEPGRAPH_TEN
#undef STEPGRAPH_30
#undef STEPGRAPH_N64
#undef STEPGRAPH_N128
#undef STEPGRAPH_WGMMA_AS
#undef STEPGRAPH_WGMMA
#undef STEPGRAPH_STEP

}  // namespace stepgraph::attention
