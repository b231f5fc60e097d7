// Batch norm's elementwise kernels where a max-pool follows. The unpooled y is never written.
//
// With a stride of 2, y and dy are a quarter of the size, and the backward's sums read only the x
// that were picked: about 11 bytes an element in all (half precision) rather than 27.
#include "batch_norm/batch_norm.cuh"

namespace stepgraph::batch_norm {
namespace {

using Bytes = Pack<std::uint8_t, 8>;

// kSize is the window's size where it is the usual 3, so that its loads overlap; else 0.
template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads, kHeavyBlocksPerSm)
    normalize_and_pool_kernel(BatchNorm op, Matrix pooled) {
  const Place place;
  if (place.column >= pooled.width) return;
  const Normalizer normalize(op, place.column, pooled.width);
  const Pool pool = op.pool;
  const int size = kSize ? kSize : pool.size;
  for (std::int64_t step = place.first; step < pooled.rows; step += place.stride) {
    const unsigned row = pooled.rows - 1 - step, line = row / pool.pooled_width;
    const int left = row % pool.pooled_width * pool.stride - pool.padding;
    const int top = line % pool.pooled_height * pool.stride - pool.padding;
    const T* image = as<const T>(op.x) +
                     static_cast<std::int64_t>(line / pool.pooled_height) * pool.height *
                         pool.width * pooled.width +
                     place.column;
    Octet best, picked{};
    int position[8] = {};
#pragma unroll
    for (int k = 0; k < 8; ++k) best.at[k] = -INFINITY;
#pragma unroll
    for (int cell = 0; cell < size * size; ++cell) {
      // Outside the image, the nearest pixel is read instead. It is in the window too, and ties
      // keep the first, so the choice is the one that max_pool2d makes.
      const int y = min(max(top + cell / size, 0), pool.height - 1),
                x = min(max(left + cell % size, 0), pool.width - 1);
      const Octet values =
          load<8>(image + static_cast<std::int64_t>(y * pool.width + x) * pooled.width);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float value = normalize(values.at[k], k);
        if (value > best.at[k] || value != value) {
          best.at[k] = value, picked.at[k] = values.at[k],
          position[k] = (y - top) * size + x - left;
        }
      }
    }
    const std::int64_t index = static_cast<std::int64_t>(row) * pooled.width + place.column;
    Bytes positions;
#pragma unroll
    for (int k = 0; k < 8; ++k) positions.at[k] = position[k];
    as<Bytes>(op.position)[index / 8] = positions;
    store(as<T>(op.picked) + index, picked);
    store_result<T>(op, index, best);
  }
}

// The padded image in squares of one stride. At most two windows each way reach into a square.
struct Squares {
  unsigned down, across;
  __host__ __device__ explicit Squares(const Pool& pool)
      : down(ceil_div(pool.height + pool.padding, pool.stride)),
        across(ceil_div(pool.width + pool.padding, pool.stride)) {}
};

// A row of `squares` is one of them. kStride is the usual 2, so that its loads overlap; else 0.
template <typename T, int kStride>
__global__ void __launch_bounds__(kThreads, kHeavyBlocksPerSm)
    unpooled_gradient_kernel(BatchNorm op, Matrix squares, const T* g, const float* terms, T* dx) {
  const Place place;
  if (place.column >= squares.width) return;
  const InputGradient gradient(op, terms, place.column, squares.width);
  const Pool pool = op.pool;
  const Squares grid(pool);
  const int stride = kStride ? kStride : pool.stride;
  for (std::int64_t step = place.first; step < squares.rows; step += place.stride) {
    const unsigned square = squares.rows - 1 - step, line = square / grid.across;
    const unsigned image = line / grid.down, top = line % grid.down, left = square % grid.across;
    // Of a pixel of this square; negative in the padding.
    const auto index_of = [&](int pixel) -> std::int64_t {
      const unsigned y = top * stride + pixel / stride - pool.padding;
      const unsigned x = left * stride + pixel % stride - pool.padding;
      if (y >= pool.height || x >= pool.width) return -1;
      return std::int64_t{(image * pool.height + y) * pool.width + x} * squares.width +
             place.column;
    };
    const auto x_at = [&](int pixel) {
      return load_if<T>(op.x, index_of(pixel), index_of(pixel) >= 0);
    };
    Pack<T, 8> x[kStride ? kStride * kStride : 1], values[4] = {};
    std::uint64_t positions[4] = {};  // a byte for each channel
#pragma unroll
    for (int pixel = 0; pixel < kStride * kStride; ++pixel) x[pixel] = x_at(pixel);
#pragma unroll
    for (int window = 0; window < 4; ++window) {
      const unsigned py = top - window / 2, px = left - window % 2;
      if (py >= pool.pooled_height || px >= pool.pooled_width) continue;
      const std::int64_t row = (image * pool.pooled_height + py) * pool.pooled_width + px;
      const std::int64_t index = row * squares.width + place.column;
      positions[window] = as<const std::uint64_t>(op.position)[index / 8];
      values[window] = load_raw<8>(g + index);
    }
#pragma unroll
    for (int pixel = 0; pixel < stride * stride; ++pixel) {
      if (index_of(pixel) < 0) continue;
      Octet sum{};
#pragma unroll
      for (int window = 0; window < 4; ++window) {
        const int dy = pixel / stride + window / 2 * stride,
                  dx = pixel % stride + window % 2 * stride;
        if (dy >= pool.size || dx >= pool.size) continue;
        const auto differs = positions[window] ^ (dy * pool.size + dx) * 0x0101010101010101ull;
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          if (!(differs & 0xffull << 8 * k)) sum.at[k] += static_cast<float>(values[window].at[k]);
        }
      }
      store(dx + index_of(pixel),
            gradient(sum, kStride ? x[kStride ? pixel : 0] : x_at(pixel), 0xff));
    }
  }
}

}  // namespace

void normalize_and_pool(const BatchNorm& op, Matrix pooled, cudaStream_t on) {
  const Launch out(pooled, true);
  dispatch(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel =
        op.pool.size == 3 ? normalize_and_pool_kernel<T, 3> : normalize_and_pool_kernel<T, 0>;
    kernel<<<out.grid, out.block, 0, on>>>(op, pooled);
  });
}

void unpool_gradient(const BatchNorm& op, Matrix shape, Address g, const float* terms, Address dx,
                     cudaStream_t on) {
  const Squares grid(op.pool);
  const std::int64_t images = shape.rows / (op.pool.height * op.pool.width);
  const Matrix squares{images * grid.down * grid.across, shape.width};
  const Launch in(squares, true);
  dispatch(op.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel =
        op.pool.stride == 2 ? unpooled_gradient_kernel<T, 2> : unpooled_gradient_kernel<T, 0>;
    kernel<<<in.grid, in.block, 0, on>>>(op, squares, as<const T>(g), terms, as<T>(dx));
  });
}

}  // namespace stepgraph::batch_norm
