// The two matmuls of an MLP that are followed by elementwise work, with that work as an epilogue.
//
//   forward:   z = x W^T + bias       y = activation(z)      slopes = activation'(z)
//   backward:  dz = (dy V) * slopes   dbias = dz's column sums     (V is the next layer's weight)
//
// z and dy V are never written. The slopes take z's place in memory, so one backward kernel serves
// all activations. They lie in the order of the threads that make and use them.
//
// With a gate, z has the halves g and u, and y = activation(g) * u. Their slopes are
// activation'(g) * u and activation(g), and dy V is multiplied by each in turn.
//
// Reference: mlp and gated_mlp in _ops/mlp.py.
#include "common/activations.cuh"
#include "gemm/matmul.h"
#include "sm90/matmul.cuh"

namespace stepgraph {
namespace {

using namespace matmul;

using MlpPlan = Plan<2, 2, true, 6>;
constexpr int kDown = MlpPlan::kDown, kAcross = MlpPlan::kAcross;

class Slopes {
 public:
  Slopes(Address at, int rows, int width) : at_(as<uint4>(at)), rows_(rows), width_(width) {}

  // They are used once, much later, so they should not push anything out of the cache.
  STEPGRAPH_INLINE void put(const Operand& x, int row, int column) const {
    if (!has(row, column)) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      __stcs(own(row, column) + i * kGroupThreads,
             uint4{x.at[4 * i], x.at[4 * i + 1], x.at[4 * i + 2], x.at[4 * i + 3]});
    }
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
struct Activate {
  Activation kind;
  const T* bias;
  int width;
  Slopes slopes;

  STEPGRAPH_INLINE Nothing start(MlpPlan::Tile& tile, Place place) const {
    start_from_bias(tile, bias, place.column, width);
    return {};
  }

  // One copy of the code serves all panels: unrolled, it would not fit the instruction cache.
  template <typename Writer>
  STEPGRAPH_INLINE void finish(MlpPlan::Tile& tile, Place place, Nothing, Writer& writer) const {
#pragma unroll 1
    for (int index = 0; index < kDown * kAcross; ++index) {
      const int down = index % kDown, across = index / kDown;
      Accumulator z = tile[0][0];
      for_panels(tile, [&](Accumulator& panel, int i, int j) {
        if (i + j > 0 && i == down && j == across) z = panel, pin(z);
      });
      Operand y, slope;
      with_activation(kind, [&](auto function) {
        Accumulator values, derivatives;
#pragma unroll
        for (int k = 0; k < 32; ++k) {
          const Activated a = activate<decltype(function)::value, false>(z.at[k]);
          values.at[k] = a.value, derivatives.at[k] = a.slope;
        }
        y = rounded<T>(values), slope = rounded<T>(derivatives);
      });
      const int row = place.row + down * kSide, column = place.column + across * kSide;
      writer.put(y, row, column);
      slopes.put(slope, row, column);
    }
  }
};

// A tile's two panels across are those of g and of u.
template <typename T>
struct Gate {
  Activation kind;
  const T* bias;
  int width;
  Runs runs;
  Slopes slopes;

  STEPGRAPH_INLINE Nothing start(MlpPlan::Tile& tile, Place place) const {
    start_from_bias(tile, bias, place.column / 2 + runs.first, width, runs.second - runs.first);
    return {};
  }

  template <typename Writer>
  STEPGRAPH_INLINE void finish(MlpPlan::Tile& tile, Place place, Nothing, Writer& writer) const {
    static_assert(kDown == 2 && kAcross == 2);
#pragma unroll 1
    for (int down = 0; down < kDown; ++down) {
      Operand y, of_gate, of_other;
      with_activation(kind, [&](auto function) {
        Accumulator products, values, derivatives;
#pragma unroll
        for (int k = 0; k < 32; ++k) {
          const Activated a = activate<decltype(function)::value, false>(tile[0][0].at[k]);
          const float other = tile[0][1].at[k];
          products.at[k] = a.value * other;
          values.at[k] = a.value, derivatives.at[k] = a.slope * other;
        }
        y = rounded<T>(products), of_gate = rounded<T>(derivatives), of_other = rounded<T>(values);
      });
      tile[0][0] = tile[1][0], tile[0][1] = tile[1][1];
      const int row = place.row + down * kSide, column = place.column / 2;
      writer.put(y, row, column);
      slopes.put(of_gate, row, column + runs.first);
      slopes.put(of_other, row, column + runs.second);
    }
  }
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

// The result has kParts times the product's `width`.
template <typename T, int kParts>
struct TimesSlopes {
  Slopes slopes;
  float* partials;  // a row for each warp of each row of tiles
  int rows, width;

  struct Fetched {
    Operand at[kDown][kAcross];
  };

  STEPGRAPH_INLINE Fetched start(MlpPlan::Tile& tile, Place place) const {
    Fetched fetched;
    for_panels(tile, [&](Accumulator& panel, int i, int j) {
      panel = {};
      fetched.at[i][j] = slopes.get(place.row + i * kSide, place.column + j * kSide);
    });
    return fetched;
  }

  // The registers hold one part's slopes, so the next part's are fetched as those are used.
  template <typename Writer>
  STEPGRAPH_INLINE void finish(MlpPlan::Tile& tile, Place place, Fetched fetched,
                               Writer& writer) const {
    const std::int64_t partial_row =
        place.row / (kDown * kSide) * kGroupWarps + own_warp() % kGroupWarps;
#pragma unroll
    for (int index = 0; index < kParts * kAcross; ++index) {
      const int part = index / kAcross, j = index % kAcross;
      const int column = place.column + j * kSide, first = part * width + column;
      if (kParts > 1 && column >= width) continue;  // or it would reach into the next part
      float sums[16] = {};
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        Accumulator panel = tile[i][j];
#pragma unroll
        for (int k = 0; k < 32; k += 2) {
          const float2 slope = unpacked<T>(fetched.at[i][j].at[k / 2]);
          sums[k / 4 * 2] += panel.at[k] *= slope.x;
          sums[k / 4 * 2 + 1] += panel.at[k + 1] *= slope.y;
        }
        writer.put(rounded<T>(panel), place.row + i * kSide, first);
        if (part + 1 < kParts) fetched.at[i][j] = slopes.get(place.row + i * kSide, first + width);
      }
      if (!partials) continue;
      const float2 pair = sum_over_rows(sums);
      const int own = threadIdx.x % 32 * 2;
      if (place.row < rows && column + own < width) {
        *reinterpret_cast<float2*>(partials + partial_row * kParts * width + first + own) = pair;
      }
    }
  }
};

template <typename T, typename Epilogue>
void launch_linear(const Linear& op, Runs runs, Address y, int width, Epilogue epilogue,
                   Address stream) {
  if (op.rows == 0) return;
  const Stored x{op.x, op.rows, op.depth, op.depth}, result{y, op.rows, width, width};
  const Shape shape{{op.rows}, op.width, {op.depth}, {1}, runs};
  if (op.transposed) {
    const Stored weight{op.weight, op.depth, op.width, op.width};
    launch<T, MlpPlan, false, true>(x, weight, result, shape, epilogue, stream);
  } else {
    const Stored weight{op.weight, op.width, op.depth, op.depth};
    launch<T, MlpPlan, false, false>(x, weight, result, shape, epilogue, stream);
  }
}

template <typename Body>
void dispatch_half(Dtype dtype, Body body) {
  if (dtype == Dtype::f32) throw std::invalid_argument("matmul: no kernel for fp32");
  dtype == Dtype::f16 ? body(__half{}) : body(__nv_bfloat16{});
}

}  // namespace

void linear_activation(Linear op, Activation kind, std::optional<int> gate, Address bias, Address y,
                       Address slopes, Address stream) {
  if (gate && op.width % (2 * kSide)) throw std::invalid_argument("matmul: the halves are ragged");
  const Slopes kept(slopes, op.rows, op.width);
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (!gate) {
      const Activate<T> epilogue{kind, as<const T>(bias), op.width, kept};
      return launch_linear<T>(op, {}, y, op.width, epilogue, stream);
    }
    const int half = op.width / 2;
    const Runs runs = *gate ? Runs{half, 0} : Runs{0, half};
    const Gate<T> epilogue{kind, as<const T>(bias), op.width, runs, kept};
    launch_linear<T>(op, runs, y, half, epilogue, stream);
  });
}

void linear_times_slopes(Linear op, bool gated, Address slopes, Address y, Address partials,
                         Address stream) {
  const int width = gated ? 2 * op.width : op.width;
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto run = [&](auto parts) {
      const TimesSlopes<T, decltype(parts)::value> epilogue{
          {slopes, op.rows, width}, as<float>(partials), op.rows, op.width};
      launch_linear<T>(op, {}, y, width, epilogue, stream);
    };
    gated ? run(std::integral_constant<int, 2>{}) : run(std::integral_constant<int, 1>{});
  });
}

}  // namespace stepgraph
