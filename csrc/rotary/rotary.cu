// The rotary position embedding, on the one matrix that holds query, key and value.
//
//   low' = low * cos_low - high * sin_low        high' = high * cos_high + low * sin_high
//
// where low and high are the halves of a head. The backward is the transposed map. Either reads and
// writes the matrix once; in place, only query and key.
//
// Launch: a thread takes 8 elements of each half of kHeads heads, which share its angles.
//
// Reference: rotary in _ops/rotary.
#include "common/common.cuh"
#include "rotary/rotary.h"

namespace stepgraph {
namespace {

constexpr int kThreads = 128, kHeads = 4;

__host__ __device__ int heads_to_write(const Rotary& op) {
  return op.x == op.y ? op.rotated : op.heads;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) rotary_kernel(Rotary op, bool backward) {
  const int half = op.width / 2, lanes = half / 8;
  const int heads = heads_to_write(op), teams = ceil_div(heads, kHeads);
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t row = thread / (lanes * teams);
  if (row >= op.rows) return;
  const int within = thread - row * lanes * teams, team = within / lanes;
  const int column = within % lanes * 8;
  const auto index = [&](int i) { return (row * op.heads + team + i * teams) * op.width + column; };
  Pack<T, 8> low[kHeads], high[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (team + i * teams >= heads) break;
    const T* x = as<const T>(op.x) + index(i);
    low[i] = load_raw<8>(x), high[i] = load_raw<8>(x + half);
  }
  const std::int64_t angle = row % op.angles * op.width + column;
  const float *cos = as<const float>(op.cos) + angle, *sin = as<const float>(op.sin) + angle;
  const auto cos_low = load<8>(cos), cos_high = load<8>(cos + half);
  const auto into_low = load<8>(backward ? sin + half : sin);
  const auto into_high = load<8>(backward ? sin : sin + half);
  const float sign = backward ? -1 : 1;
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int head = team + i * teams;
    if (head >= heads) break;
    auto a = convert<float>(low[i]), b = convert<float>(high[i]);
    if (head < op.rotated) {
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float turned = a.at[k] * cos_low.at[k] - sign * b.at[k] * into_low.at[k];
        b.at[k] = b.at[k] * cos_high.at[k] + sign * a.at[k] * into_high.at[k];
        a.at[k] = turned;
      }
    }
    T* y = as<T>(op.y) + index(i);
    store(y, a), store(y + half, b);
  }
}

}  // namespace

void rotary(Rotary op, bool backward, Address stream) {
  const std::int64_t threads = op.rows * ceil_div(heads_to_write(op), kHeads) * (op.width / 16);
  if (threads == 0) return;
  const auto blocks = static_cast<unsigned>(ceil_div<std::int64_t>(threads, kThreads));
  dispatch(op.dtype, [&](auto zero) {
    rotary_kernel<decltype(zero)><<<blocks, kThreads, 0, as_stream(stream)>>>(op, backward);
  });
  check_launch("rotary");
}

}  // namespace stepgraph
