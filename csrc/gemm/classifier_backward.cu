// The gradients of the classifier of classifier.cuh, from what its forward has left.
#include "gemm/classifier.cuh"

namespace stepgraph {
namespace {

using namespace classifier;

// Packs x again, times the factor. The matmul reads whole panels, so the last is filled with zeros.
__global__ void scale_rows_kernel(Classifier op, Ledger ledger, const float* cotangent, T* scaled) {
  const std::int64_t slot = own_item();
  if (slot >= min(op.rows, round_up(ledger.counts->rows, kSide))) return;
  const bool filled = slot < ledger.counts->counted;
  const std::int64_t row = filled ? ledger.row_of_slot[slot] : 0;
  const float factor = filled ? ledger.factor(cotangent, slot) : 0;
  for (int i = threadIdx.x % 32 * 8; i < op.depth; i += 32 * 8) {
    Octet x = convert<float>(load_if<T>(op.x, row * op.depth + i, filled));
#pragma unroll
    for (float& value : x.at) value *= factor;
    store(scaled + slot * op.depth + i, x);
  }
}

struct WriteParts {
  float* parts;  // [splits][counted][width]
  const Counts* counts;
  int width;

  STEPGRAPH_INLINE Nothing start(BackwardPlan::Tile& tile, Place) const {
    start_from_zero(tile);
    return {};
  }

  template <typename Writer>
  STEPGRAPH_INLINE void finish(BackwardPlan::Tile& tile, Place place, Nothing, Writer&) const {
    const std::int64_t counted = counts->counted;
    for_panels(tile, [&](Accumulator& panel, int i, int j) {
#pragma unroll
      for (int k = 0; k < 32; k += 2) {
        const int slot = place.row + i * kSide + own_row() + panel.half_of(k) * 8;
        const int column = place.column + j * kSide + own_column() + panel.column_of(k);
        if (slot >= counted || column >= width) continue;
        *reinterpret_cast<float2*>(parts + (place.split * counted + slot) * width + column) = {
            panel.at[k], panel.at[k + 1]};
      }
    });
  }
};

__global__ void unpack_rows_kernel(Classifier op, Ledger ledger, const float* cotangent,
                                   const float* parts, T* dx) {
  const std::int64_t row = own_item();
  if (row >= op.rows) return;
  const Counts counts = *ledger.counts;
  const int slot = ledger.slot_of_row[row], splits = slot < 0 ? 0 : counts.splits;
  const float factor = slot < 0 ? 0 : ledger.factor(cotangent, slot);
  for (int i = threadIdx.x % 32 * 8; i < op.depth; i += 32 * 8) {
    Octet sum{};
#pragma unroll 4
    for (std::int64_t split = 0; split < splits; ++split) {
      const Octet part = load<8>(parts + (split * counts.counted + slot) * op.depth + i);
#pragma unroll
      for (int k = 0; k < 8; ++k) sum.at[k] += factor * part.at[k];
    }
    store(dx + row * op.depth + i, sum);
  }
}

// A block of 32 x 8 threads takes 256 classes of every kBiasParts-th group of rows.
__global__ void bias_parts_kernel(Classifier op, Ledger ledger, const float* cotangent,
                                  float* parts) {
  __shared__ Octet of_thread[32 * 8];
  const int column = (blockIdx.x * 32 + threadIdx.x) * 8;
  const int counted = column < op.classes ? ledger.counts->counted : 0;
  Octet sum{};
#pragma unroll 4
  for (std::int64_t slot = blockIdx.y * 8 + threadIdx.y; slot < counted; slot += kBiasParts * 8) {
    const Octet g = load<8>(as<const T>(op.gradient) + slot * pitch_of(op) + column);
    const float factor = ledger.factor(cotangent, slot);
#pragma unroll
    for (int k = 0; k < 8; ++k) sum.at[k] += factor * g.at[k];
  }
  sum = sum_over_y(sum, of_thread);
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    if (threadIdx.y != 0 || column + k >= op.classes) break;
    parts[std::int64_t{blockIdx.y} * op.classes + column + k] = sum.at[k];
  }
}

Size counted_rows(const Classifier& op) { return {op.rows, &Ledger(op).counts->rows}; }

}  // namespace

void classifier_dx(Classifier op, Address cotangent, Address dx, Address scratch, Address stream) {
  if (op.rows == 0) return;
  const Ledger ledger(op);
  launch<T, BackwardPlan, false, true>(
      {wide(op), narrow(op, op.weight, op.classes)},
      {counted_rows(op), op.depth, {op.classes}, {1, &ledger.counts->splits}},
      WriteParts{as<float>(scratch), ledger.counts, op.depth}, stream);
  unpack_rows_kernel<<<ceil_div(op.rows, kRowsPerBlock), 32 * kRowsPerBlock, 0,
                       as_stream(stream)>>>(op, ledger, as<const float>(cotangent),
                                            as<const float>(scratch), as<T>(dx));
  check_launch("classifier_dx");
}

void classifier_dweight(Classifier op, Address cotangent, Address dweight, bool adds,
                        Address scratch, Address stream) {
  const auto on = as_stream(stream);
  if (op.rows == 0) {
    if (adds) return;
    return check(cudaMemsetAsync(as<T>(dweight), 0, sizeof(T) * op.classes * op.depth, on),
                 "dweight");
  }
  scale_rows_kernel<<<ceil_div(op.rows, kRowsPerBlock), 32 * kRowsPerBlock, 0, on>>>(
      op, Ledger(op), as<const float>(cotangent), as<T>(scratch));
  check_launch("classifier_dweight");
  const Matrices matrices{wide(op), narrow(op, scratch, op.rows), narrow(op, dweight, op.classes)};
  const Shape shape{{op.classes}, op.depth, counted_rows(op)};
  launch<T, BackwardPlan, true, true>(matrices, shape, Store<T>{{}, nullptr, op.depth, adds},
                                      stream);
}

void classifier_dbias(Classifier op, Address cotangent, Address dbias, Address scratch,
                      Address stream) {
  const int parts = op.rows ? kBiasParts : 0;
  if (parts) {
    bias_parts_kernel<<<dim3(ceil_div(op.classes, 256), parts), dim3(32, 8), 0,
                        as_stream(stream)>>>(op, Ledger(op), as<const float>(cotangent),
                                             as<float>(scratch));
  }
  finish_column_sums({{scratch, dbias, parts, op.classes, Dtype::bf16}}, stream);
}

}  // namespace stepgraph
