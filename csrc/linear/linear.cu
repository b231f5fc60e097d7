// Elementwise work on a linear layer's output that also yields the gradient of its bias.
//
// Bytes per element (half precision)
//   bias_activation_forward:   reads x, writes y (4)
//   bias_activation_backward:  reads x and dy, writes dx (6); the bias gradient costs no more
//   join_columns:              reads and writes once (4), likewise
//
// Launch: a block is 32 x 8 threads over 256 columns and every gridDim.y-th group of rows, so a
// thread stays on its 8 columns and keeps their bias and sums in registers.
#include <algorithm>

#include "common/activations.cuh"
#include "common/columns.cuh"
#include "linear/linear.h"

namespace stepgraph {
namespace {

constexpr int kLanes = 32, kRowsAtOnce = 8, kBlocksPerSm = 3;

int blocks_across(int width) { return ceil_div(width, kLanes * 8); }

// `Work` says what a row's 8 elements are made from (`fetch`) and how (`finish`). Fetching several
// rows before finishing any keeps enough loads in flight.
template <typename T, typename Work>
__global__ void __launch_bounds__(kLanes* kRowsAtOnce, kBlocksPerSm)
    columns_kernel(const __grid_constant__ Work shared, T* out, Matrix shape, float* partials) {
  __shared__ Octet scratch[kLanes * kRowsAtOnce];
  constexpr int kDepth = sizeof(T) == 4 ? Work::kDepth / 2 : Work::kDepth;
  const int column = (blockIdx.x * kLanes + threadIdx.x) * 8;
  const int stride = gridDim.y * kRowsAtOnce;
  Octet sums{};
  if (column < shape.width) {
    const auto work = shared.at(column, shape.width);
    for (std::int64_t first = blockIdx.y * kRowsAtOnce + threadIdx.y; first < shape.rows;
         first += kDepth * stride) {
      decltype(work.fetch(0)) fetched[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (first + d * stride < shape.rows) fetched[d] = work.fetch(first + d * stride);
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (first + d * stride >= shape.rows) break;
        const Octet result = work.finish(fetched[d]);
        store(out + (first + d * stride) * shape.width + column, result);
#pragma unroll
        for (int k = 0; k < 8; ++k) sums.at[k] += Work::kSums ? result.at[k] : 0;
      }
    }
  }
  if (!Work::kSums || !partials) return;
  sums = sum_over_y(sums, scratch);
  if (threadIdx.y == 0 && column < shape.width) {
    store(partials + static_cast<std::int64_t>(blockIdx.y) * shape.width + column, sums);
  }
}

template <typename T, typename Work>
void launch(Work work, Address out, Address partials, Matrix shape, Address stream) {
  const dim3 grid(blocks_across(shape.width), partial_rows_of_columns(shape.width));
  columns_kernel<<<grid, dim3(kLanes, kRowsAtOnce), 0, as_stream(stream)>>>(work, as<T>(out), shape,
                                                                            as<float>(partials));
  check_launch("columns");
}

template <typename T, Activation kKind, bool kBackward>
struct ActivationWork {
  static constexpr bool kSums = kBackward;
  static constexpr int kDepth = kBackward ? 2 : 4;
  const T *x, *bias, *dy;

  struct AtColumn {
    const T *x, *dy;
    int width;
    Octet bias;
    struct Row {
      Pack<T, 8> x, dy;
    };
    __device__ Row fetch(std::int64_t row) const {
      return {load_raw<8>(x + row * width),
              kBackward ? load_raw<8>(dy + row * width) : Pack<T, 8>{}};
    }
    __device__ Octet finish(const Row& row) const {
      Octet result = convert<float>(row.x);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const Activated a = activate<kKind, sizeof(T) == 4>(result.at[k] + bias.at[k]);
        result.at[k] = kBackward ? a.slope * static_cast<float>(row.dy.at[k]) : a.value;
      }
      return result;
    }
  };

  __device__ AtColumn at(int column, int width) const {
    return {x + column, dy + column, width, bias ? load<8>(bias + column) : Octet{}};
  }
};

template <bool kBackward>
void launch_activation(Activation kind, Dtype dtype, Address x, Address bias, Address dy,
                       Address out, Address partials, Matrix shape, Address stream) {
  dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    with_activation(kind, [&](auto function) {
      const ActivationWork<T, decltype(function)::value, kBackward> work{
          as<const T>(x), as<const T>(bias), as<const T>(dy)};
      launch<T>(work, out, partials, shape, stream);
    });
  });
}

template <typename T>
struct JoinWork {
  static constexpr bool kSums = true;
  static constexpr int kDepth = 4;
  const T* parts[kMostParts];
  int widths[kMostParts];

  struct AtColumn {
    const T* source;
    int width;
    __device__ Pack<T, 8> fetch(std::int64_t row) const {
      return load_raw<8>(source + row * width);
    }
    __device__ Octet finish(const Pack<T, 8>& row) const { return convert<float>(row); }
  };

  __device__ AtColumn at(int column, int) const {
    int part = 0;
    while (column >= widths[part]) column -= widths[part++];
    return {parts[part] + column, widths[part]};
  }
};

}  // namespace

int partial_rows_of_columns(int width) {
  const int one_wave = multiprocessors() * kBlocksPerSm / blocks_across(width);
  return std::clamp(one_wave, 1, most_partial_rows());
}

void bias_activation_forward(Activation kind, Dtype dtype, Address x, Address bias, Address y,
                             Matrix shape, Address stream) {
  launch_activation<false>(kind, dtype, x, bias, 0, y, 0, shape, stream);
}

void bias_activation_backward(Activation kind, Dtype dtype, Address x, Address bias, Address dy,
                              Address dx, Address partials, Matrix shape, Address stream) {
  launch_activation<true>(kind, dtype, x, bias, dy, dx, partials, shape, stream);
}

void join_columns(Dtype dtype, const std::vector<Address>& parts, const std::vector<int>& widths,
                  Address joined, Address partials, std::int64_t rows, Address stream) {
  if (parts.size() > kMostParts || parts.size() != widths.size())
    throw std::invalid_argument("join_columns: parts");
  dispatch(dtype, [&](auto zero) {
    using T = decltype(zero);
    JoinWork<T> work{};
    Matrix shape{rows, 0};
    for (std::size_t i = 0; i < parts.size(); ++i) {
      work.parts[i] = as<const T>(parts[i]), work.widths[i] = widths[i], shape.width += widths[i];
    }
    launch<T>(work, joined, partials, shape, stream);
  });
}

}  // namespace stepgraph
