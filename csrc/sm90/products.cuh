// The matrix instruction for a row of several panels.
#pragma once

#include "sm90/tiles.cuh"

namespace stepgraph::matmul {

#define STEPGRAPH_4(x, i) "+f"(x.at[i]), "+f"(x.at[i + 1]), "+f"(x.at[i + 2]), "+f"(x.at[i + 3])
#define STEPGRAPH_32(x)                                                                            \
  STEPGRAPH_4(x, 0), STEPGRAPH_4(x, 4), STEPGRAPH_4(x, 8), STEPGRAPH_4(x, 12), STEPGRAPH_4(x, 16), \
      STEPGRAPH_4(x, 20), STEPGRAPH_4(x, 24), STEPGRAPH_4(x, 28)
#define STEPGRAPH_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define STEPGRAPH_60                                                                 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" STEPGRAPH_TEN(1) STEPGRAPH_TEN(2) STEPGRAPH_TEN(3) \
      STEPGRAPH_TEN(4) STEPGRAPH_TEN(5)
#define STEPGRAPH_90 STEPGRAPH_60 STEPGRAPH_TEN(6) STEPGRAPH_TEN(7) STEPGRAPH_TEN(8)
#define STEPGRAPH_120 STEPGRAPH_90 STEPGRAPH_TEN(9) STEPGRAPH_TEN(10) STEPGRAPH_TEN(11)
#define STEPGRAPH_WGMMA_AS(types, n, operands, ...)                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32" types operands \
               : __VA_ARGS__                                                   \
               : STEPGRAPH_INPUTS)
#define STEPGRAPH_WGMMA(...)                        \
  if constexpr (std::is_same_v<T, __half>) {        \
    STEPGRAPH_WGMMA_AS(".f16.f16 ", __VA_ARGS__);   \
  } else {                                          \
    STEPGRAPH_WGMMA_AS(".bf16.bf16 ", __VA_ARGS__); \
  }

// d += a b^T over a depth of 16, for a whole row of panels in one instruction.
#define STEPGRAPH_INPUTS "l"(a), "l"(b), "n"(int{kTransposedA}), "n"(int{kTransposedB})
template <typename T, bool kTransposedA, bool kTransposedB, int kAcross>
STEPGRAPH_INLINE void multiply_row(Accumulator (&d)[kAcross], std::uint64_t a, std::uint64_t b) {
  if constexpr (kAcross == 2) {
    STEPGRAPH_WGMMA(128, "{" STEPGRAPH_60 ",%60,%61,%62,%63}, %64, %65, 1, 1, 1, %66, %67;",
                    STEPGRAPH_32(d[0]), STEPGRAPH_32(d[1]))
  } else if constexpr (kAcross == 3) {
    STEPGRAPH_WGMMA(192, "{" STEPGRAPH_90 ",%90,%91,%92,%93,%94,%95}, %96, %97, 1, 1, 1, %98, %99;",
                    STEPGRAPH_32(d[0]), STEPGRAPH_32(d[1]), STEPGRAPH_32(d[2]))
  } else {
    static_assert(kAcross == 4);
    STEPGRAPH_WGMMA(256,
                    "{" STEPGRAPH_120
                    ",%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, 1, 1, 1, %130, %131;",
                    STEPGRAPH_32(d[0]), STEPGRAPH_32(d[1]), STEPGRAPH_32(d[2]), STEPGRAPH_32(d[3]))
  }
}
#undef STEPGRAPH_INPUTS

// hopper.cuh's multiply_add, with half as many instructions for two panels.
#define STEPGRAPH_INPUTS \
  "r"(a.at[i]), "r"(a.at[i + 1]), "r"(a.at[i + 2]), "r"(a.at[i + 3]), "l"(right)
template <typename T>
STEPGRAPH_INLINE void multiply_add_wide(Accumulator (&d)[2], const Operand& a,
                                        const Panel (&b)[2]) {
  constexpr std::uint64_t kNextPanel = sizeof(Panel) / 16 << 16;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    const auto right = descriptor(b[0], i / 4 * 2048) | kNextPanel;
    STEPGRAPH_WGMMA(128, "{" STEPGRAPH_60 ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;",
                    STEPGRAPH_32(d[0]), STEPGRAPH_32(d[1]))
  }
}
#undef STEPGRAPH_INPUTS

#undef STEPGRAPH_4
#undef STEPGRAPH_32
#undef STEPGRAPH_TEN
#undef STEPGRAPH_60
#undef STEPGRAPH_90
#undef STEPGRAPH_120
#undef STEPGRAPH_WGMMA_AS
#undef STEPGRAPH_WGMMA

// Names the `part`-th 16 of the depth in a run of panels. A transposed panel's rows are the depth.
// The layout is `descriptor`'s, with the distance to the next panel.
template <bool kTransposed>
STEPGRAPH_INLINE std::uint64_t part_of(const Panel& first, int part) {
  constexpr std::uint64_t kLayout = 1ull << 62 | 64ull << 32 | sizeof(Panel) / 16 << 16;
  const unsigned start = shared_address(&first) & 0x3ffff;  // without the block's rank
  return kLayout + start / 16 + part * (kTransposed ? 128 : 2);
}

}  // namespace stepgraph::matmul
