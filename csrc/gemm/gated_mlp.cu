// The two matmuls of a gated MLP that are followed by elementwise work, with that work as an
// epilogue. z = x W^T + bias has the halves g and u.
//
//   forward:   hidden = activation(g) * u
//   backward:  dg = dh * activation'(g) * u     du = dh * activation(g)
//              dbias = their column sums
//
// where dh = dy V, with the next layer's weight V, is never written. Only z is kept between the
// two: the backward writes `hidden` again for V's gradient, and so needs a third less memory.
//
// Where a dropout drops `hidden`, the forward keeps zeros as g and u, which makes both gradients
// zero. Elsewhere it scales u. So the backward needs no mask, and only the scale for du.
//
// Reference: gated_mlp in _ops/mlp.
#include "common/activations.cuh"
#include "gemm/linear.cuh"

namespace stepgraph {
namespace {

using namespace matmul;

// The first half of a tile's strips are g's, and the others u's.
template <typename T>
struct Gate : Trailing {
  static constexpr int kSlices = Held::kStrips / 2;
  Activation kind;
  const T* bias;
  int rows, half;
  Dropout dropout;
  Runs runs;
  Kept z;

  STEPGRAPH_INLINE void start(WidePlan::Tile& tile, Place place) const {
    start_from_bias<WidePlan>(tile, bias, place.column, 2 * half, runs);
  }

  template <typename Writer>
  STEPGRAPH_INLINE void slice(int index, Held& held, Place place, Writer& writer) const {
    const int column = place.column / 2 + index * kStripWidth;
    if (column >= half) return;  // or it would reach into the other half
    const auto both = held.get<2, kSlices>(index);
    Strip g = both.at[0], u = both.at[1];
    if (dropout.mask) {
      const Survivors<unsigned short> survivors(dropout.mask, rows, half, place.row, column);
      survivors.template keep<T>(g, 1);
      survivors.template keep<T>(u, *as<const float>(dropout.keep_scale));
    }
    Strip hidden;
    with_activation(kind, [&](auto function) {
      constexpr Activation kKind = decltype(function)::value;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const float2 x = unpacked<T>(g.at[k]), by = unpacked<T>(u.at[k]);
        hidden.at[k] = packed<T>(activate<kKind, false>(x.x).value * by.x,
                                 activate<kKind, false>(x.y).value * by.y);
      }
    });
    writer.put(hidden, place.row, column);
    z.put(g, place.row, column + runs.first, index % kPanelStrips);
    z.put(u, place.row, column + runs.second, index % kPanelStrips);
  }
};

// Its loads and three results are too much to trail, so here the groups take turns. It loops over a
// tile's panels, moving the next to the front: unrolled, it would not fit the instruction cache.
template <typename T>
struct GateBackward {
  using P = TurnsPlan;
  static constexpr int kPanels = P::kDown * P::kAcross;
  Activation kind;
  int rows, half;
  Runs runs;
  Kept z;
  const float* keep_scale;
  bool writes_hidden;
  float* partials;  // a row for each warp of each row of panels

  struct Halves {
    Operand g, u;
  };

  static STEPGRAPH_INLINE Place panel_at(Place place, int index) {
    return {place.row + index % P::kDown * kSide, place.column + index / P::kDown * kSide};
  }

  STEPGRAPH_INLINE Halves fetch(Place at) const {
    return {z.get(at.row, at.column + runs.first), z.get(at.row, at.column + runs.second)};
  }

  // The registers hold one panel's z. The others' wait in the L2 cache.
  STEPGRAPH_INLINE Halves start(P::Tile& tile, Place place) const {
    for_panels(tile, [](Accumulator& panel, int, int) { panel = {}; });
#pragma unroll
    for (int index = 1; index < kPanels; ++index) {
      const Place at = panel_at(place, index);
      z.prefetch(at.row, at.column + runs.first), z.prefetch(at.row, at.column + runs.second);
    }
    return fetch(place);
  }

  STEPGRAPH_INLINE void leave_sums(const Operand& x, int row, int column) const {
    float sums[16] = {};
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      const float2 pair = unpacked<T>(x.at[k]);
      sums[k / 2 * 2] += pair.x, sums[k / 2 * 2 + 1] += pair.y;
    }
    const float2 pair = sum_over_rows(sums);
    const std::int64_t partial_row = row / kSide * kGroupWarps + own_warp() % kGroupWarps;
    if (row < rows)
      reinterpret_cast<float2*>(partials + partial_row * 2 * half + column)[threadIdx.x % 32] =
          pair;
  }

  template <typename Writer>
  STEPGRAPH_INLINE void finish(P::Tile& tile, Place place, Halves now, Writer& writer) const {
#pragma unroll 1
    for (int index = 0; index < kPanels; ++index) {
      const Place at = panel_at(place, index);
      if (at.column >= half) break;  // or it would reach into the other half
      Operand hidden;
      with_activation(kind, [&](auto function) {
#pragma unroll
        for (int k = 0; k < 16; ++k) {
          // Or all would be unpacked before the switch, which takes too many registers.
          asm volatile("" : "+r"(now.g.at[k]), "+r"(now.u.at[k]));
          const float2 g = unpacked<T>(now.g.at[k]), u = unpacked<T>(now.u.at[k]);
          const float2 dh{tile[0][0].at[2 * k], tile[0][0].at[2 * k + 1]};
          const Activated x = activate<decltype(function)::value, false>(g.x);
          const Activated y = activate<decltype(function)::value, false>(g.y);
          hidden.at[k] = packed<T>(x.value * u.x, y.value * u.y);
          now.g.at[k] = packed<T>(dh.x * x.slope * u.x, dh.y * y.slope * u.y);
          now.u.at[k] = packed<T>(dh.x * x.value, dh.y * y.value);
        }
      });
      if (keep_scale) {
#pragma unroll
        for (unsigned& pair : now.u.at) {
          const float2 du = unpacked<T>(pair);
          pair = packed<T>(du.x * __ldg(keep_scale), du.y * __ldg(keep_scale));
        }
      }
      const Halves next = index + 1 < kPanels ? fetch(panel_at(place, index + 1)) : Halves{};
      if (writes_hidden) writer.put_second(hidden, at.row, at.column);
      writer.put(now.g, at.row, at.column + runs.first);
      writer.put(now.u, at.row, at.column + runs.second);
      if (partials) {
        leave_sums(now.g, at.row, at.column + runs.first);
        leave_sums(now.u, at.row, at.column + runs.second);
      }
      now = next;
#pragma unroll
      for (int p = 1; p < kPanels; ++p) {
        tile[(p - 1) % P::kDown][(p - 1) / P::kDown] = tile[p % P::kDown][p / P::kDown];
      }
    }
  }
};

Runs runs_of(int gate, int half) {
  if (half % kSide) throw std::invalid_argument("matmul: the halves are ragged");
  return gate ? Runs{half, 0} : Runs{0, half};
}

}  // namespace

void linear_gate(Linear op, Activation kind, int gate, Dropout dropout, Address bias,
                 Address hidden, Address z, Address stream) {
  const int half = op.width / 2;
  const Runs runs = runs_of(gate, half);
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Gate<T> epilogue{{},      kind, as<const T>(bias),     op.rows, half,
                           dropout, runs, {z, op.rows, op.width}};
    launch_linear<T, WidePlan>(op, hidden, half, epilogue, stream, runs);
  });
}

void linear_gate_backward(Linear op, Activation kind, int gate, Address keep_scale, Address z,
                          Address dz, Address hidden, Address partials, Address stream) {
  const int half = op.width;
  const Runs runs = runs_of(gate, half);
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Kept kept{z, op.rows, 2 * half};
    const GateBackward<T> epilogue{kind,        op.rows,
                                   half,        runs,
                                   kept,        as<const float>(keep_scale),
                                   hidden != 0, as<float>(partials)};
    launch_linear<T, TurnsPlan>(op, dz, 2 * half, epilogue, stream, {}, hidden);
  });
}

}  // namespace stepgraph
