// The fused updates: LAMB in one pass over memory, Adam, AdamW and SGD.
//
// Formula (g times the unscale and clip factors; norms over a whole tensor, on all ranks)
//   m = b1*m + (1-b1)*g      v = b2*v + (1-b2)*g*g
//   u = (m/(1-b1^t)) / (sqrt(v/(1-b2^t)) + eps) + wd*p
//   p -= lr * r * u          LAMB: r = |p|/|u|, or 1 if either is 0; otherwise r = 1
//
// Bytes per element (half g, fp32 state, half copy): 28, after the norm's 2
//   reads g p m v (14), writes p m v and the copy (14)
//
// LAMB needs r before it can write any p. So resident blocks take chunks in order from a ticket
// counter, write m and v, keep u in shared memory, publish their chunk's norms, wait for the rest
// of the tensor, and apply. A tensor that spans ranks, or has more chunks than there are resident
// blocks, takes a second pass instead, which recomputes u for 12 more bytes.
//
// Invariants
//   - A block waits only for chunks of its own tensor. Tickets go in order and the launch is
//     cooperative, so each of those is held by a running block or goes to the next free one.
//   - Padding is zero and stays zero, so it adds nothing to a norm.
//   - Sums use a fixed order, no float atomics: reruns match bit for bit.
//   - Products and sums are rounded one by one, as the unfused ops round them.
//   - A skipped update writes nothing.
//   - No allocation, no host sync: safe to capture in a CUDA graph.
//
// Reference: _ops/fused_optimizer_plain.py.
#include <cuda/atomic>

#include "segments.cuh"

namespace stepgraph {
namespace {

// Of 4, 5 and 6 blocks on a multiprocessor, 5 are fastest for BERT-base on an H100.
constexpr int kLambBlocksPerSm = 5;
constexpr int kStride = kThreads * 4;

// m and v pass through once. Marking them so leaves L2 to p, which LAMB reads again.
__device__ __forceinline__ Quad load_once(const float* source) {
  const float4 v = __ldcs(reinterpret_cast<const float4*>(source));
  return {{v.x, v.y, v.z, v.w}};
}

__device__ __forceinline__ void store_once(float* target, const Quad& q) {
  __stcs(reinterpret_cast<float4*>(target), make_float4(q.at[0], q.at[1], q.at[2], q.at[3]));
}

__device__ __forceinline__ float mul_add(float a, float b, float c) {
  return __fadd_rn(__fmul_rn(a, b), c);
}

__device__ __forceinline__ float adam_direction(const Scalars& s, float m, float v) {
  const float denominator = __fadd_rn(__fsqrt_rn(__fmul_rn(v, s.unbias2)), s.eps);
  return __fdiv_rn(__fmul_rn(m, s.unbias1), denominator);
}

// Advances one element's moments and returns u.
template <Rule kRule>
__device__ __forceinline__ float direction(const Scalars& s, float decay, float g, float p,
                                           float& m, float& v) {
  g = __fmul_rn(__fmul_rn(g, s.factor), s.clip);
  if constexpr (kRule == Rule::adam || kRule == Rule::sgd) g = mul_add(decay, p, g);
  if constexpr (kRule == Rule::sgd) {
    m = mul_add(s.beta1, m, g);
    return s.nesterov ? mul_add(s.beta1, m, g) : m;
  }
  m = mul_add(s.beta1, m, __fmul_rn(s.rest1, g));
  v = mul_add(s.beta2, v, __fmul_rn(s.rest2, __fmul_rn(g, g)));
  const float a = adam_direction(s, m, v);
  return kRule == Rule::adam ? a : mul_add(decay, p, a);
}

// One chunk's state.
struct State {
  float *p, *m, *v;
  Address copy;
  Dtype copy_type;
  float decay;

  __device__ State(const Segment& segment, const Chunk& chunk)
      : p(as<float>(segment.master) + chunk.start),
        m(segment.m ? as<float>(segment.m) + chunk.start : nullptr),
        v(as<float>(segment.v) + chunk.start),
        copy(segment.copy ? segment.copy + chunk.start * sizeof(__half) : 0),
        copy_type(segment.copy_type),
        decay(segment.weight_decay) {}

  // Reads g, p, m and v at i, writes m and v, and returns u.
  template <Rule kRule, typename T>
  __device__ __forceinline__ Quad advance(const Scalars& s, const T* gradient, int i, int count,
                                          Quad& p4) const {
    constexpr bool kSgd = kRule == Rule::sgd;
    p4 = load<4>(p + i);
    Quad m4 = kSgd && !m ? Quad{} : load_once(m + i);
    Quad v4 = kSgd ? Quad{} : load_once(v + i);
    Quad u = load_bounded<4>(gradient, i, count);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      u.at[k] = direction<kRule>(s, decay, u.at[k], p4.at[k], m4.at[k], v4.at[k]);
    if (!kSgd || m) store_once(m + i, m4);
    if (!kSgd) store_once(v + i, v4);
    return u;
  }

  __device__ __forceinline__ void apply(int i, Quad p4, const Quad& u, float rate) const {
#pragma unroll
    for (int k = 0; k < 4; ++k) p4.at[k] = mul_add(-rate, u.at[k], p4.at[k]);
    store_once(p + i, p4);
    if (copy && copy_type == Dtype::f16) store(as<__half>(copy) + i, p4);
    if (copy && copy_type == Dtype::bf16) store(as<__nv_bfloat16>(copy) + i, p4);
  }
};

__device__ __forceinline__ float squares(Quad q, Dtype rounded_to = Dtype::f32) {
  if (rounded_to == Dtype::f16) q = convert<float>(convert<__half>(q));
  if (rounded_to == Dtype::bf16) q = convert<float>(convert<__nv_bfloat16>(q));
  return fmaf(q.at[0], q.at[0], q.at[1] * q.at[1]) + fmaf(q.at[2], q.at[2], q.at[3] * q.at[3]);
}

__device__ __forceinline__ float lamb_rate(const Scalars& s, const Segment& segment, Norms norms) {
  const bool adapts = segment.adapt && norms.parameter > 0 && norms.update > 0;
  return static_cast<float>(s.lr * segment.lr_scale *
                            (adapts ? sqrt(norms.parameter) / sqrt(norms.update) : 1.0));
}

__device__ __forceinline__ Norms load_fresh(const Norms* norms) {  // past L1, which may be stale
  const double2 pair = __ldcg(reinterpret_cast<const double2*>(norms));
  return {pair.x, pair.y};
}

// One block: the norm, the skip, the clip, the bias corrections; and it rewinds the counters.
__global__ void __launch_bounds__(kNormPartials)
    prepare_kernel(DeviceTable table, Options options, const double* partials, const float* factor,
                   const double* lr, const std::int64_t* step, float* norm_out, bool* skipped_out,
                   Norms* shared_norms, int shared_rows) {
  for (int i = threadIdx.x; i < table.segment_count; i += blockDim.x) table.arrived[i] = 0;
  for (int i = threadIdx.x; i < shared_rows; i += blockDim.x) shared_norms[i] = {};
  const float norm = static_cast<float>(sqrt(block_sum(partials[threadIdx.x])));
  if (threadIdx.x != 0) return;
  const double t = static_cast<double>(*step + 1);
  Scalars s;
  s.lr = *lr;
  s.factor = factor ? *factor : 1.f;
  s.clip = options.max_norm > 0 ? fminf(1.f, static_cast<float>(options.max_norm) / (norm + 1e-6f))
                                : 1.f;
  s.beta1 = options.beta1, s.rest1 = 1 - options.beta1, s.unbias1 = 1 / (1 - pow(options.beta1, t));
  s.beta2 = options.beta2, s.rest2 = 1 - options.beta2, s.unbias2 = 1 / (1 - pow(options.beta2, t));
  s.eps = options.eps;
  s.nesterov = options.nesterov;
  s.skipped = !isfinite(norm * norm);
  *table.scalars = s;
  *table.ticket = 0;
  *norm_out = norm;
  *skipped_out = s.skipped;
}

template <Rule kRule>
__global__ void __launch_bounds__(kThreads) elementwise_kernel(DeviceTable table) {
  const Scalars s = *table.scalars;
  if (s.skipped) return;
  const Chunk chunk(table, blockIdx.x);
  const Segment& segment = table.segments[chunk.segment_index];
  const State state(segment, chunk);
  const float rate = static_cast<float>(s.lr * segment.lr_scale);
  with_gradient(table, chunk, [&](auto gradient) {
    for (int i = threadIdx.x * 4; i < chunk.count; i += kStride) {
      Quad p;
      const Quad u = state.advance<kRule>(s, gradient, i, chunk.count, p);
      state.apply(i, p, u, rate);
    }
  });
}

// Publishes this chunk's norms. The last block of a segment to arrive sums them all.
__device__ __forceinline__ void publish(const DeviceTable& table, int chunk, int segment_index,
                                        Norms own, Norms* shared_norms) {
  const Segment& segment = table.segments[segment_index];
  cuda::atomic_ref<int, cuda::thread_scope_device> arrived(table.arrived[segment_index]);
  own = {block_sum(own.parameter), block_sum(own.update)};
  bool last = false;
  if (threadIdx.x == 0) {
    table.chunk_norms[chunk] = own;
    last = arrived.fetch_add(1, cuda::memory_order_acq_rel) == segment.chunks - 1;
  }
  if (!__syncthreads_or(last)) return;
  Norms total{};
  for (int i = threadIdx.x; i < segment.chunks; i += kThreads) {
    const Norms part = load_fresh(table.chunk_norms + segment.first_chunk + i);
    total.parameter += part.parameter, total.update += part.update;
  }
  total = {block_sum(total.parameter), block_sum(total.update)};
  if (threadIdx.x == 0) {
    table.segment_norms[segment_index] = total;
    if (segment.shared_row >= 0 && segment.counted) shared_norms[segment.shared_row] = total;
    arrived.fetch_add(1, cuda::memory_order_release);
  }
}

__global__ void __launch_bounds__(kThreads, kLambBlocksPerSm)
    lamb_kernel(DeviceTable table, Norms* shared_norms) {
  __shared__ Quad kept[kChunk / 4];  // u; each thread reads back only what it wrote
  __shared__ Scalars s;
  __shared__ int ticket;
  __shared__ float rate;
  if (table.scalars->skipped) return;
  if (threadIdx.x == 0) s = *table.scalars;
  while (true) {
    if (threadIdx.x == 0) ticket = atomicAdd(table.ticket, 1);
    __syncthreads();
    const int index = ticket;
    if (index >= table.chunks) return;
    const Chunk chunk(table, index);
    const Segment& segment = table.segments[chunk.segment_index];
    const State state(segment, chunk);
    const Dtype norm_type = segment.norm_type;
    Norms own{};
    with_gradient(table, chunk, [&](auto gradient) {
#pragma unroll 1
      for (int i = threadIdx.x * 4; i < chunk.count; i += kStride) {
        Quad p;
        const Quad u = state.advance<Rule::lamb>(s, gradient, i, chunk.count, p);
        kept[i / 4] = u;
        own.parameter += squares(p, norm_type), own.update += squares(u);
      }
    });
    if (segment.adapt) publish(table, index, chunk.segment_index, own, shared_norms);
    if (segment.two_pass) continue;
    if (threadIdx.x == 0) {
      cuda::atomic_ref<int, cuda::thread_scope_device> arrived(table.arrived[chunk.segment_index]);
      while (segment.adapt && arrived.load(cuda::memory_order_acquire) <= segment.chunks)
        __nanosleep(100);
      rate = lamb_rate(s, segment, load_fresh(table.segment_norms + chunk.segment_index));
    }
    __syncthreads();
    constexpr int kLoads = 4;
    for (int first = threadIdx.x * 4; first < chunk.count; first += kLoads * kStride) {
      Quad p[kLoads] = {};
#pragma unroll
      for (int k = 0, i = first; k < kLoads; ++k, i += kStride) {
        if (i < chunk.count) p[k] = load_once(state.p + i);
      }
#pragma unroll
      for (int k = 0, i = first; k < kLoads; ++k, i += kStride) {
        if (i < chunk.count) state.apply(i, p[k], kept[i / 4], rate);
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    lamb_second_pass_kernel(DeviceTable table, const Norms* shared_norms) {
  const Scalars s = *table.scalars;
  if (s.skipped) return;
  const Chunk chunk(table, table.second_pass[blockIdx.x]);
  const Segment& segment = table.segments[chunk.segment_index];
  const State state(segment, chunk);
  const bool shared = segment.shared_row >= 0;
  const float rate = lamb_rate(
      s, segment,
      shared ? shared_norms[segment.shared_row] : table.segment_norms[chunk.segment_index]);
  for (int i = threadIdx.x * 4; i < chunk.count; i += kStride) {
    const Quad p = load_once(state.p + i), m = load_once(state.m + i), v = load_once(state.v + i);
    Quad u;
#pragma unroll
    for (int k = 0; k < 4; ++k)
      u.at[k] = mul_add(state.decay, p.at[k], adam_direction(s, m.at[k], v.at[k]));
    state.apply(i, p, u, rate);
  }
}

}  // namespace

int resident_lamb_blocks() {
  int per_multiprocessor = 0;
  check(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, lamb_kernel, kThreads, 0),
      "occupancy");
  return per_multiprocessor * multiprocessors();
}

void update(const Table& table, Options options, Address norm_partials, Address factor, Address lr,
            Address step, Address norm, Address skipped, Address shared_norms, int shared_rows,
            Address stream) {
  DeviceTable device = table.device();
  Norms* shared = as<Norms>(shared_norms);
  const cudaStream_t on = as_stream(stream);
  prepare_kernel<<<1, kNormPartials, 0, on>>>(device, options, as<const double>(norm_partials),
                                              as<const float>(factor), as<const double>(lr),
                                              as<const std::int64_t>(step), as<float>(norm),
                                              as<bool>(skipped), shared, shared_rows);
  check_launch("prepare");
  if (device.chunks == 0) return;
  if (options.rule == Rule::lamb) {
    void* arguments[] = {&device, &shared};
    const int blocks = std::min(device.chunks, resident_lamb_blocks());
    check(cudaLaunchCooperativeKernel(lamb_kernel, blocks, kThreads, arguments, 0, on), "lamb");
    return;
  }
  const auto kernel = options.rule == Rule::adam    ? elementwise_kernel<Rule::adam>
                      : options.rule == Rule::adamw ? elementwise_kernel<Rule::adamw>
                                                    : elementwise_kernel<Rule::sgd>;
  kernel<<<device.chunks, kThreads, 0, on>>>(device);
  check_launch("update");
}

void finish_lamb(const Table& table, Address shared_norms, Address stream) {
  const DeviceTable& device = table.device();
  if (device.second_pass_chunks == 0) return;
  lamb_second_pass_kernel<<<device.second_pass_chunks, kThreads, 0, as_stream(stream)>>>(
      device, as<const Norms>(shared_norms));
  check_launch("lamb second pass");
}

}  // namespace stepgraph
