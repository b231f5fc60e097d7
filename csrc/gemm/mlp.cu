// The two matmuls of an MLP that are followed by elementwise work, with that work as an epilogue.
//
//   forward:   z = x W^T + bias       y = activation(z)      slopes = activation'(z)
//   backward:  dz = (dy V) * slopes   dbias = dz's column sums     (V is the next layer's weight)
//
// z and dy V are never written. The slopes take z's place in memory, so one backward kernel serves
// all activations. They lie in the order of the threads that make and use them. A dropout of y
// goes into the slopes too, so the backward knows nothing of it.
//
// Reference: mlp in _ops/mlp.
#include "common/activations.cuh"
#include "gemm/linear.cuh"

namespace stepgraph {
namespace {

using namespace matmul;

constexpr int kDown = TurnsPlan::kDown, kAcross = TurnsPlan::kAcross;

template <typename T>
struct Activate {
  Activation kind;
  const T* bias;
  int rows, width;
  Dropout dropout;
  Kept slopes;

  STEPGRAPH_INLINE Nothing start(TurnsPlan::Tile& tile, Place place) const {
    start_from_bias<TurnsPlan>(tile, bias, place.column, width);
    return {};
  }

  // One copy of the code serves all panels: unrolled, it would not fit the instruction cache.
  template <typename Writer>
  STEPGRAPH_INLINE void finish(TurnsPlan::Tile& tile, Place place, Nothing, Writer& writer) const {
#pragma unroll 1
    for (int index = 0; index < kDown * kAcross; ++index) {
      const int down = index % kDown, across = index / kDown;
      Accumulator z = tile[0][0];
      for_panels(tile, [&](Accumulator& panel, int i, int j) {
        if (i + j > 0 && i == down && j == across) z = panel, pin(z);
      });
      const int row = place.row + down * kSide, column = place.column + across * kSide;
      const Survivors<unsigned long long> survivors(dropout.mask, rows, width, row, column);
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
      if (dropout.mask) {
        const float scale = *as<const float>(dropout.keep_scale);
        survivors.template keep<T>(y, scale), survivors.template keep<T>(slope, scale);
      }
      writer.put(y, row, column);
      slopes.put(slope, row, column);
    }
  }
};

template <typename T>
struct TimesSlopes {
  Kept slopes;
  float* partials;  // a row for each warp of each row of tiles
  int rows, width;

  struct Fetched {
    Operand at[kDown][kAcross];
  };

  STEPGRAPH_INLINE Fetched start(TurnsPlan::Tile& tile, Place place) const {
    Fetched fetched;
    for_panels(tile, [&](Accumulator& panel, int i, int j) {
      panel = {};
      fetched.at[i][j] = slopes.get(place.row + i * kSide, place.column + j * kSide);
    });
    return fetched;
  }

  template <typename Writer>
  STEPGRAPH_INLINE void finish(TurnsPlan::Tile& tile, Place place, Fetched fetched,
                               Writer& writer) const {
    const std::int64_t partial_row =
        place.row / (kDown * kSide) * kGroupWarps + own_warp() % kGroupWarps;
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const int column = place.column + j * kSide;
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
        writer.put(rounded<T>(panel), place.row + i * kSide, column);
      }
      if (!partials) continue;
      const float2 pair = sum_over_rows(sums);
      const int own = threadIdx.x % 32 * 2;
      if (place.row < rows && column + own < width) {
        *reinterpret_cast<float2*>(partials + partial_row * width + column + own) = pair;
      }
    }
  }
};

}  // namespace

void linear_activation(Linear op, Activation kind, Dropout dropout, Address bias, Address y,
                       Address slopes, Address stream) {
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const Activate<T> epilogue{kind,     as<const T>(bias), op.rows,
                               op.width, dropout,           {slopes, op.rows, op.width}};
    launch_linear<T, TurnsPlan>(op, y, op.width, epilogue, stream);
  });
}

void linear_times_slopes(Linear op, Address slopes, Address y, Address partials, Address stream) {
  dispatch_half(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const TimesSlopes<T> epilogue{
        {slopes, op.rows, op.width}, as<float>(partials), op.rows, op.width};
    launch_linear<T, TurnsPlan>(op, y, op.width, epilogue, stream);
  });
}

}  // namespace stepgraph
