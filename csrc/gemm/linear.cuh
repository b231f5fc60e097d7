// What the kernels of linear layers share: their launch, and parts of their epilogues.
#pragma once

#include "gemm/matmul.h"
#include "sm90/matmul.cuh"

namespace stepgraph::matmul {

// A matrix that a forward's epilogue leaves for the backward's, in the order of their threads.
class Kept {
 public:
  Kept(Address at, int rows, int width) : at_(as<uint4>(at)), rows_(rows), width_(width) {}

  // They are used once, much later, so they should not push anything out of the cache.
  STEPGRAPH_INLINE void put(const Operand& x, int row, int column) const {
#pragma unroll
    for (int i = 0; i < kPanelStrips; ++i) {
      put(Strip{x.at[4 * i], x.at[4 * i + 1], x.at[4 * i + 2], x.at[4 * i + 3]}, row, column, i);
    }
  }

  // Strip number `index` of the panel that `column` lies in.
  STEPGRAPH_INLINE void put(Strip x, int row, int column, int index) const {
    if (!has(row, column)) return;
    __stcs(own(row, column) + index * kGroupThreads, uint4{x.at[0], x.at[1], x.at[2], x.at[3]});
  }

  STEPGRAPH_INLINE Operand get(int row, int column) const {
    Operand x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 v = has(row, column) ? __ldcs(own(row, column) + i * kGroupThreads) : uint4{};
      x.at[4 * i] = v.x, x.at[4 * i + 1] = v.y, x.at[4 * i + 2] = v.z, x.at[4 * i + 3] = v.w;
    }
    return x;
  }

  // Into the L2 cache, for a `get` that follows soon.
  STEPGRAPH_INLINE void prefetch(int row, int column) const {
    if (threadIdx.x % kGroupThreads != 0 || !has(row, column)) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(own(row, column)),
                 "n"(sizeof(Panel)));
  }

 private:
  STEPGRAPH_INLINE bool has(int row, int column) const {
    return at_ && row < rows_ && column < width_;
  }
  STEPGRAPH_INLINE uint4* own(int row, int column) const {
    const auto panel = std::int64_t{row / kSide} * ceil_div(width_, kSide) + column / kSide;
    return at_ + panel * 4 * kGroupThreads + threadIdx.x % kGroupThreads;
  }

  uint4* at_;
  int rows_, width_;
};

template <typename T>
STEPGRAPH_INLINE unsigned packed(float low, float high) {
  Accumulator two{low, high};
  return rounded<T>(two).at[0];
}

// A thread's share of a dropout's mask, in as many columns as a Word has bits.
template <typename Word>
class Survivors {
 public:
  STEPGRAPH_INLINE Survivors(Address mask, int rows, int width, int row, int column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::int64_t own = row + own_row() + 8 * half;
      const bool inside = mask && own < rows && column < width;
      bits_[half] = inside ? __ldg(as<const Word>(mask + (own * width + column) / 8)) : 0;
    }
  }

  // Makes the others zero, and scales these. `x` is a Strip or an Operand.
  template <typename T, typename Pairs>
  STEPGRAPH_INLINE void keep(Pairs& x, float scale) const {
    const Word own[] = {Word(bits_[0] >> own_column()), Word(bits_[1] >> own_column())};
#pragma unroll
    for (int k = 0; k < 2 * sizeof(Word); ++k) {
      const unsigned two = own[k % 2] >> k / 2 * 8;
      const float2 pair = unpacked<T>(x.at[k]);
      x.at[k] = packed<T>(two & 1 ? pair.x * scale : 0, two & 2 ? pair.y * scale : 0);
    }
  }

 private:
  Word bits_[2];
};

// Adds x[i] over the 8 lanes that share own_column(). Each round halves what a lane is left with,
// so lane l ends with the sums of x[2 * (l / 4)] and the next.
STEPGRAPH_INLINE float2 sum_over_rows(float (&x)[16]) {
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int count = 8 >> round;
    const bool upper = threadIdx.x & 2 * count;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= count) continue;
      const float kept = upper ? x[i + count] : x[i], given = upper ? x[i] : x[i + count];
      x[i] = kept + __shfl_xor_sync(0xffffffffu, given, 2 * count);
    }
  }
  return {x[0], x[1]};
}

// The result is `width` wide. `second` is a matrix of the product's shape, for the epilogue to
// fill.
template <typename T, typename P, typename Epilogue>
void launch_linear(const Linear& op, Address y, int width, Epilogue epilogue, Address stream,
                   Runs runs = {}, Address second = 0) {
  if (op.rows == 0) return;
  const auto rows_of = [&](Address at, int columns) {
    return Stored{at, op.rows, columns, columns};
  };
  const auto weight = [&](Address at, int depth) {
    return op.transposed ? Stored{at, depth, op.width, op.width}
                         : Stored{at, op.width, depth, depth};
  };
  const Matrices matrices{rows_of(op.x, op.depth),  weight(op.weight, op.depth),
                          rows_of(y, width),        rows_of(op.low, op.rank),
                          weight(op.high, op.rank), rows_of(second, op.width)};
  const Shape shape{{op.rows}, op.width, {op.depth}, {1}, runs, op.rank};
  op.transposed ? launch<T, P, false, true>(matrices, shape, epilogue, stream)
                : launch<T, P, false, false>(matrices, shape, epilogue, stream);
}

template <typename Body>
void dispatch_half(Dtype dtype, Body body) {
  if (dtype == Dtype::f32) throw std::invalid_argument("matmul: no kernel for fp32");
  dtype == Dtype::f16 ? body(__half{}) : body(__nv_bfloat16{});
}

}  // namespace stepgraph::matmul
