// The two matmuls of gated experts that are followed by elementwise work, with that work as an
// epilogue. z = x W^T + bias has the halves g and u, and s is the choice's score.
//
//   forward:   hidden = activation(g) * u
//   backward:  dg = s * dh * activation'(g) * u     du = s * dh * activation(g)
//              ds = dh . hidden
//
// where dh = dy V, with the second layer's weights V, is never written. ds is also dy . (hidden
// V^T), but this way the second layer's result need not be kept. Only z is: the backward writes s *
// hidden for V's gradient.
//
// Reference: expert_mlp in _ops/experts.
#include "common/activations.cuh"
#include "experts/rows.cuh"

namespace stepgraph {
namespace {

using namespace grouped;

// z lies as strips of 64 columns, so that a tile's part of each is in one piece. Within a strip's
// row, the elements lie in the order of the threads that hold them.
struct KeptRows {
  Address at;
  int rows;

  STEPGRAPH_INLINE uint4* line(int row, int column) const {
    return as<uint4>(at) + (std::int64_t{column / kSide} * rows + row) * 8;
  }

  // Calls body(address, first pair) for this thread's four pieces of the panel at `row`.
  template <typename Body>
  STEPGRAPH_INLINE void for_own(int row, int end, int column, Body body) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = row + own_row() + i / 2 * 8;
      if (own < end) body(line(own, column) + i % 2 * 4 + own_lane() % 4, i % 2 * 8 + i / 2);
    }
  }

  STEPGRAPH_INLINE void put(const Operand& x, int row, int end, int column) const {
    for_own(row, at ? end : 0, column, [&](uint4* piece, int k) {
      __stcs(piece, uint4{x.at[k], x.at[k + 2], x.at[k + 4], x.at[k + 6]});
    });
  }

  STEPGRAPH_INLINE Operand get(int row, int end, int column) const {
    Operand x{};
    for_own(row, end, column, [&](uint4* piece, int k) {
      const uint4 v = __ldcs(piece);
      x.at[k] = v.x, x.at[k + 2] = v.y, x.at[k + 4] = v.z, x.at[k + 6] = v.w;
    });
    return x;
  }
};

// Both epilogues loop over a tile's panels, moving the next to the front. Unrolled, their code
// would not fit the instruction cache.

// A tile's four panels are two of g and then two of u.
template <typename T>
struct Gate {
  Activation kind;
  Runs runs;
  KeptRows z;
  GroupedRows hidden;

  STEPGRAPH_INLINE Nothing start(const Groups&, Tile) const { return {}; }

  STEPGRAPH_INLINE void finish(WidePlan::Tile& d, Tile tile, Nothing, Panel& buffer) const {
    Accumulator &g = d[0][0], &u = d[0][2];
#pragma unroll 1
    for (int index = 0; index < 2; ++index) {
      const int row = tile.row, column = tile.column / 2 + index * kSide;
      if (column >= hidden.width) break;
      z.put(rounded<T>(g), row, tile.end, column + runs.first);
      z.put(rounded<T>(u), row, tile.end, column + runs.second);
      with_activation(kind, [&](auto function) {
#pragma unroll
        for (int k = 0; k < 32; ++k) {
          u.at[k] *= activate<decltype(function)::value, false>(g.at[k]).value;
        }
      });
      const int own = row + lanes_row();
      scatter(buffer, rounded<T>(u), hidden, own < tile.end ? own : -1, column);
      g = d[0][1], u = d[0][3];
    }
  }
};

template <typename T>
struct GateBackward {
  using P = TurnsPlan;
  Activation kind;
  Runs runs;
  KeptRows z;
  GroupedRows dz, hidden;
  const float* scores;
  float* dscores;

  struct Fetched {
    Operand g, u;
    int choices[P::kDown];
    float scores[P::kDown];
  };

  static STEPGRAPH_INLINE unsigned pair_of(float low, float high) {
    return rounded<T>(Accumulator{low, high}).at[0];
  }

  // The registers hold one panel's z. The others' wait in the L2 cache.
  STEPGRAPH_INLINE Fetched start(const Groups& groups, Tile tile) const {
    const int strip = threadIdx.x % kGroupThreads, column = tile.column + strip / 2 * kSide;
    if (strip < 2 * P::kAcross && column < hidden.width) {
      const uint4* first = z.line(tile.row, column + (strip % 2 ? runs.second : runs.first));
      const int bytes = min(P::kDown * kSide, tile.end - tile.row) * 128;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
    }
    Fetched fetched{z.get(tile.row, tile.end, tile.column + runs.first),
                    z.get(tile.row, tile.end, tile.column + runs.second)};
#pragma unroll
    for (int i = 0; i < P::kDown; ++i) {
      const int choice = choice_of(groups, tile.row + i * kSide + lanes_row(), tile.end);
      fetched.choices[i] = choice, fetched.scores[i] = choice < 0 ? 0 : __ldg(scores + choice);
    }
    return fetched;
  }

  STEPGRAPH_INLINE void finish(P::Tile& d, Tile tile, Fetched now, Panel& buffer) const {
    const auto of_own_row = [](auto value, int half) {
      return __shfl_sync(0xffffffffu, value, own_lane() / 4 + 8 * half);
    };
#pragma unroll 1
    for (int index = 0; index < 4; ++index) {
      const int row = tile.row + index / 2 * kSide, column = tile.column + index % 2 * kSide;
      const float score[] = {of_own_row(now.scores[0], 0), of_own_row(now.scores[0], 1)};
      Operand again;
      float dots[2] = {};
      with_activation(kind, [&](auto function) {
#pragma unroll
        for (int k = 0; k < 16; ++k) {
          // Or all would be unpacked before the switch, which takes too many registers.
          asm volatile("" : "+r"(now.g.at[k]), "+r"(now.u.at[k]));
          const float2 g = unpacked<T>(now.g.at[k]), u = unpacked<T>(now.u.at[k]);
          const float2 dh{d[0][0].at[2 * k], d[0][0].at[2 * k + 1]};
          const Activated x = activate<decltype(function)::value, false>(g.x);
          const Activated y = activate<decltype(function)::value, false>(g.y);
          const float s = score[k % 2];
          const float2 h{x.value * u.x, y.value * u.y}, scaled{s * dh.x, s * dh.y};
          dots[k % 2] += dh.x * h.x + dh.y * h.y;
          again.at[k] = pair_of(s * h.x, s * h.y);
          now.g.at[k] = pair_of(scaled.x * x.slope * u.x, scaled.y * y.slope * u.y);
          now.u.at[k] = pair_of(scaled.x * x.value, scaled.y * y.value);
        }
      });
      const int next_row = tile.row + (index + 1) / 2 * kSide;
      const int next_column = tile.column + (index + 1) % 2 * kSide;
      const int end = index < 3 && next_column < hidden.width ? tile.end : 0;
      const Operand next_g = z.get(next_row, end, next_column + runs.first);
      const Operand next_u = z.get(next_row, end, next_column + runs.second);

      const int own = row + lanes_row();
      const int place = own < tile.end && column < hidden.width ? own : -1;
      scatter(buffer, now.g, dz, place, column + runs.first);
      scatter(buffer, now.u, dz, place, column + runs.second);
      if (hidden.at) scatter(buffer, again, hidden, place, column);
      now.g = next_g, now.u = next_u;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float dot = dots[half];
        dot += __shfl_xor_sync(0xffffffffu, dot, 1), dot += __shfl_xor_sync(0xffffffffu, dot, 2);
        const std::int64_t choice = of_own_row(now.choices[0], half);
        if (choice >= 0 && column < hidden.width && own_lane() % 4 == 0) {
          dscores[choice * (hidden.width / kSide) + column / kSide] = dot;
        }
      }
      if (index % 2) now.choices[0] = now.choices[1], now.scores[0] = now.scores[1];
      d[0][0] = d[0][1], d[0][1] = d[1][0], d[1][0] = d[1][1];
    }
  }
};

Runs runs_of(int gate, int half) {
  if (half % kSide) throw std::invalid_argument("grouped matmul: the halves are ragged");
  return gate ? Runs{half, 0} : Runs{0, half};
}

}  // namespace

void grouped_gate(GroupedLinear op, Activation kind, int gate, Address hidden, Address z,
                  Address stream) {
  const Runs runs = runs_of(gate, op.width / 2);
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Gate<T> epilogue{kind, runs, {z, op.groups.rows}, {hidden, op.width / 2}};
    launch_rows<T, WidePlan>(op, epilogue, stream, runs);
  });
}

void grouped_gate_backward(GroupedLinear op, Activation kind, int gate, Address z, Address scores,
                           Address dz, Address hidden, Address dscores, Address stream) {
  const Runs runs = runs_of(gate, op.width);
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const GateBackward<T> epilogue{kind,
                                   runs,
                                   {z, op.groups.rows},
                                   {dz, 2 * op.width},
                                   {hidden, op.width},
                                   as<const float>(scores),
                                   as<float>(dscores)};
    launch_rows<T, TurnsPlan>(op, epilogue, stream);
  });
}

}  // namespace stepgraph
