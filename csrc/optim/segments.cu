// The segment table, and the two kernels that only read gradients through it.
//
// Bytes per element (half gradient): squared_norm reads 2; gather reads 2 and writes 4, and reads
// 4 more when it adds. Sums use a fixed order and no float atomics, so reruns match bit for bit.
#include <algorithm>
#include <cstring>

#include "optim/segments.cuh"

namespace stepgraph {
namespace {

// Addresses travel as launch arguments, which a CUDA graph keeps; a host buffer it would not.
struct AddressBatch {
  static constexpr int kSize = 448;  // within the 4 KB that a launch can carry
  Address at[kSize];
};

__global__ void set_gradients_kernel(Address* target, const __grid_constant__ AddressBatch batch) {
  target[threadIdx.x] = batch.at[threadIdx.x];
}

__global__ void __launch_bounds__(kThreads, 8)
    squared_norm_kernel(DeviceTable table, const float* factor_or_null, double* partials) {
  const float factor = factor_or_null ? *factor_or_null : 1.f;
  double sum = 0;
  // Last chunk first, so that the update finds the first ones still in L2.
  for (int index = table.chunks - 1 - static_cast<int>(blockIdx.x); index >= 0;
       index -= kNormPartials) {
    const Chunk chunk(table, index);
    if (!table.segments[chunk.segment_index].counted) continue;
    with_gradient(table, chunk, [&](auto gradient) {
      constexpr int kWidth = 16 / sizeof(*gradient), kStride = kThreads * kWidth, kLoads = 4;
      auto add = [&](const Pack<float, kWidth>& values) {
        float squares = 0;
#pragma unroll
        for (float value : values.at) squares = fmaf(value * factor, value * factor, squares);
        sum += squares;
      };
      int i = threadIdx.x * kWidth;
      if (chunk.count == kChunk && reinterpret_cast<Address>(gradient) % 16 == 0) {
        for (; i < kChunk; i += kLoads * kStride) {
          decltype(load_raw<kWidth>(gradient)) raw[kLoads];
#pragma unroll
          for (int k = 0; k < kLoads; ++k) raw[k] = load_raw<kWidth>(gradient + i + k * kStride);
#pragma unroll
          for (int k = 0; k < kLoads; ++k) add(convert<float>(raw[k]));
        }
      }
      for (; i < chunk.count; i += kStride) add(load_bounded<kWidth>(gradient, i, chunk.count));
    });
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(kThreads)
    gather_kernel(DeviceTable table, float* flat, const float* factor_or_null, bool add) {
  const float factor = factor_or_null ? *factor_or_null : 1.f;
  const Chunk chunk(table, blockIdx.x);
  float* target = flat + table.segments[chunk.segment_index].offset + chunk.start;
  with_gradient(table, chunk, [&](auto gradient) {
    for (int i = threadIdx.x * 4; i < chunk.count; i += kThreads * 4) {
      const Quad g = load_bounded<4>(gradient, i, chunk.count);
      Quad total = add ? load<4>(target + i) : Quad{};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        // A factor of NaN must not reach the padding.
        if (i + k < chunk.count) total.at[k] = __fadd_rn(total.at[k], __fmul_rn(g.at[k], factor));
      }
      store(target + i, total);
    }
  });
}

// Appends `count` values, or zeros, to the image; returns their offset as a pointer.
template <typename T>
T* append(std::string& image, std::size_t count, const T* values = nullptr) {
  const std::size_t offset = ceil_div<std::size_t>(image.size(), 16) * 16;
  image.resize(offset + count * sizeof(T));
  if (values && count) std::memcpy(image.data() + offset, values, count * sizeof(T));
  return as<T>(offset);
}

// How many chunks LAMB keeps on the chip. Of a tensor that does not fit it keeps the end, but not
// so much that blocks would stand still.
int kept_chunks(const Segment& segment, int slots) {
  if (!segment.adapt) return segment.chunks;
  if (segment.shared_row >= 0) return 0;
  return segment.chunks <= slots ? segment.chunks : slots * 2 / 3;
}

}  // namespace

Table::Table(std::vector<Segment> segments) {
  device_.width = segments.empty() ? Width::fp32 : segments[0].width;
  const int slots = lamb_slots(device_.width);
  std::vector<int> segment_of_chunk, second_pass;
  for (std::size_t index = 0; index < segments.size(); ++index) {
    Segment& segment = segments[index];
    device_.groups = std::max(device_.groups, segment.group + 1);
    segment.first_chunk = static_cast<int>(segment_of_chunk.size());
    segment.chunks = static_cast<int>(ceil_div<std::int64_t>(segment.count, kChunk));
    segment.second_pass_chunks = segment.chunks - kept_chunks(segment, slots);
    for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      if (chunk < segment.second_pass_chunks) second_pass.push_back(segment.first_chunk + chunk);
      segment_of_chunk.push_back(static_cast<int>(index));
    }
  }
  std::reverse(second_pass.begin(), second_pass.end());  // what was written last may be in L2
  device_.segment_count = static_cast<int>(segments.size());
  device_.chunks = static_cast<int>(segment_of_chunk.size());
  device_.second_pass_chunks = static_cast<int>(second_pass.size());
  device_.segments = append(image_, segments.size(), segments.data());
  device_.segment_of_chunk = append(image_, segment_of_chunk.size(), segment_of_chunk.data());
  device_.second_pass = append(image_, second_pass.size(), second_pass.data());
  device_.gradients = append<Address>(image_, segments.size());
  device_.chunk_norms = append<Norms>(image_, segment_of_chunk.size());
  device_.rates = append<std::uint64_t>(image_, segments.size());
  device_.arrived = append<int>(image_, segments.size());
  device_.ticket = append<int>(image_, 1);
  device_.scalars = append<Scalars>(image_, device_.groups);
}

void Table::place(Address base) {
  auto move = [base](auto*&... pointers) {
    ((pointers = reinterpret_cast<std::remove_reference_t<decltype(pointers)>>(
          base + reinterpret_cast<Address>(pointers))),
     ...);
  };
  DeviceTable& t = device_;
  move(t.segments, t.segment_of_chunk, t.second_pass, t.gradients, t.chunk_norms, t.rates,
       t.arrived, t.ticket, t.scalars);
}

void Table::set_gradients(const std::vector<Address>& gradients, Address stream) const {
  if (gradients.size() != static_cast<std::size_t>(device_.segment_count)) {
    throw std::invalid_argument("set_gradients: one address for each segment");
  }
  for (std::size_t first = 0; first < gradients.size(); first += AddressBatch::kSize) {
    const int count =
        static_cast<int>(std::min<std::size_t>(gradients.size() - first, AddressBatch::kSize));
    AddressBatch batch{};
    std::copy_n(gradients.begin() + first, count, batch.at);
    set_gradients_kernel<<<1, count, 0, as_stream(stream)>>>(device_.gradients + first, batch);
    check_launch("set_gradients");
  }
}

void Table::squared_norm(Address factor, Address partials, Address stream) const {
  squared_norm_kernel<<<kNormPartials, kThreads, 0, as_stream(stream)>>>(
      device_, as<const float>(factor), as<double>(partials));
  check_launch("squared_norm");
}

void Table::gather(Address flat, Address factor, bool add, Address stream) const {
  if (device_.chunks == 0) return;
  gather_kernel<<<device_.chunks, kThreads, 0, as_stream(stream)>>>(device_, as<float>(flat),
                                                                    as<const float>(factor), add);
  check_launch("gather");
}

}  // namespace stepgraph
