// LAMB in one pass over memory. The formulas are in update.cuh.
//
// The trust ratio |p|/|u| (1 if either is 0) takes norms over a whole tensor, on all ranks, and no
// p can be written before it is known. So resident blocks take chunks in order from a ticket
// counter, write m and v, keep u in one of their slots of shared memory, and publish the chunk's
// norms. Rather than wait for the rest of the tensor, a block goes on to its next chunk, and
// applies the earlier one once its rate has appeared. It reads p again for that, mostly from L2.
//
// A tensor that spans ranks takes a second pass instead, which recomputes u for 12 more bytes an
// element. So does the beginning of a tensor that has more chunks than there are slots. Narrow
// moments would not give the same u again, so with those the first pass only measures such chunks.
//
// No deadlock: a block waits only when all its slots are full or the tickets have run out, and the
// launch is cooperative, so every block runs. If all waited while the oldest unfinished tensor had
// chunks left, that tensor would fill every slot, and Table never lets one keep so many.
#include <algorithm>
#include <cuda/atomic>

#include "optim/update.cuh"

namespace stepgraph {
namespace {

// The fastest on an H100, where they hold 6.5 M elements and leave L1 room for the loads in flight.
constexpr int kLambThreads = 512, kBlocksPerSm = 2, kMostSlots = 3;
constexpr int kWarps = kLambThreads / 32, kStride = kLambThreads * 4;
constexpr int kSlotBytes = kChunk * sizeof(float);
constexpr unsigned kWholeWarp = 0xffffffffu;

// A rate travels in one word with the flag that it is there, so its readers need no fence.
constexpr std::uint64_t kRateKnown = std::uint64_t{1} << 32;
using RateWord = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_device>;

__device__ __forceinline__ float rate_in(std::uint64_t word) {
  return __uint_as_float(static_cast<unsigned>(word));
}

__device__ __forceinline__ float rate_for(const DeviceTable& table, const Segment& segment,
                                          Norms norms) {
  const bool adapts = norms.parameter > 0 && norms.update > 0;
  return static_cast<float>(table.scalars[segment.group].lr *
                            (adapts ? sqrt(norms.parameter) / sqrt(norms.update) : 1.0));
}

__device__ __forceinline__ float squares(Quad q, Dtype rounded_to = Dtype::f32) {
  if (rounded_to == Dtype::f16) q = convert<float>(convert<__half>(q));
  if (rounded_to == Dtype::bf16) q = convert<float>(convert<__nv_bfloat16>(q));
  return fmaf(q.at[0], q.at[0], q.at[1] * q.at[1]) + fmaf(q.at[2], q.at[2], q.at[3] * q.at[3]);
}

// A chunk in the hands of a block.
struct Work {
  Places state;
  Address gradient;
  Dtype gradient_type, norm_type;
  int chunk, segment, group, count;
  bool adapt;
  bool kept;  // its u stays in a slot; otherwise the second pass applies it
  float rate;
  unsigned seed;
};

__device__ __forceinline__ Work work_of(const DeviceTable& table, int index) {
  const Chunk chunk(table, index);
  const Segment& segment = table.segments[chunk.segment_index];
  const Scalars& scalars = table.scalars[segment.group];
  if (scalars.skipped) return {};
  const int bytes = segment.gradient_type == Dtype::f32 ? 4 : 2;
  return {Places(segment, chunk),
          table.gradients[chunk.segment_index] + chunk.start * bytes,
          segment.gradient_type,
          segment.norm_type,
          index,
          chunk.segment_index,
          segment.group,
          chunk.count,
          segment.adapt,
          index - segment.first_chunk >= segment.second_pass_chunks,
          rate_for(table, segment, {}),
          scalars.seed};
}

// What a block does in one round: it applies the slots that are ready, then advances a new chunk.
struct Plan {
  Work held[kMostSlots];
  unsigned ready;   // a bit for each slot
  Work next;        // empty if it is skipped, and once the tickets have run out
  Scalars scalars;  // of its group
  int slot;         // for its u
  bool done;
};

// One warp, whose lane k looks after slot k.
class Planner {
 public:
  __device__ __forceinline__ void operator()(const DeviceTable& table, int slots, Plan& plan) {
    const int lane = threadIdx.x % 32;
    if (plan.next.kept && lane == plan.slot) plan.held[lane] = plan.next, holds_ = true;
    const unsigned held = __ballot_sync(kWholeWarp, holds_);
    const bool idle = held && (exhausted_ || __popc(held) == slots);
    unsigned ready;
    while (true) {
      if (holds_) holds_ = !learn_rate(table, plan.held[lane]);
      ready = held & ~__ballot_sync(kWholeWarp, holds_);
      if (ready || !idle) break;
      __nanosleep(100);
    }
    __syncwarp();
    if (lane == 0) {
      // Only now that a slot is free: a ticket in the hands of a waiting block would be a deadlock.
      const int index = exhausted_ ? table.chunks : atomicAdd(table.ticket, 1);
      exhausted_ = index >= table.chunks;
      const int group = plan.next.group;
      plan.next = exhausted_ ? Work{} : work_of(table, index);
      if (plan.next.group != group) plan.scalars = table.scalars[plan.next.group];
      plan.slot = __ffs(~held | ready) - 1;
      plan.ready = ready, plan.done = exhausted_ && !held;
    }
    exhausted_ = __shfl_sync(kWholeWarp, exhausted_, 0);
  }

 private:
  static __device__ __forceinline__ bool learn_rate(const DeviceTable& table, Work& work) {
    if (!work.adapt) return true;
    const std::uint64_t word = RateWord(table.rates[work.segment]).load(cuda::memory_order_relaxed);
    work.rate = rate_in(word);
    return word;
  }

  bool holds_ = false, exhausted_ = false;
};

// One warp: publishes a chunk's norms. The last chunk of a segment to arrive sums them all.
__device__ __forceinline__ void publish(const DeviceTable& table, int chunk, int segment_index,
                                        float2 of_lane, Norms* shared_norms) {
  const Segment& segment = table.segments[segment_index];
  const int lane = threadIdx.x % 32, chunks = segment.chunks;
  const Norms own{warp_sum<double>(of_lane.x), warp_sum<double>(of_lane.y)};
  bool last = false;
  if (lane == 0) {
    table.chunk_norms[chunk] = own;
    cuda::atomic_ref<int, cuda::thread_scope_device> arrived(table.arrived[segment_index]);
    last = arrived.fetch_add(1, cuda::memory_order_acq_rel) == chunks - 1;
  }
  __syncwarp();
  if (!__any_sync(kWholeWarp, last)) return;
  const auto* parts = reinterpret_cast<const double2*>(table.chunk_norms + segment.first_chunk);
  Norms total{};
#pragma unroll 8
  for (int i = lane; i < chunks; i += 32) {
    const double2 part = __ldcg(parts + i);  // past L1, which may be stale
    total.parameter += part.x, total.update += part.y;
  }
  total = {warp_sum(total.parameter), warp_sum(total.update)};
  if (lane != 0) return;
  if (segment.shared_row >= 0 && segment.counted) shared_norms[segment.shared_row] = total;
  RateWord(table.rates[segment_index])
      .store(kRateKnown | __float_as_uint(rate_for(table, segment, total)),
             cuda::memory_order_relaxed);
}

template <Width kWidth>
__device__ __forceinline__ void apply(const Work& work, const Quad* kept) {
  const State<kWidth, 4> state(work.state, work.seed);
  typename State<kWidth, 4>::Master p[kChunk / kStride] = {};
#pragma unroll
  for (int k = 0, i = threadIdx.x * 4; k < kChunk / kStride; ++k, i += kStride) {
    if (i < state.count()) p[k] = state.template fetch_p<false>(i);
  }
#pragma unroll
  for (int k = 0, i = threadIdx.x * 4; k < kChunk / kStride; ++k, i += kStride) {
    if (i < state.count()) state.put_p(i, descended(state.decoded(p[k]), kept[i / 4], work.rate));
  }
}

// Returns this thread's part of the squared norms of p and u.
template <Width kWidth>
__device__ __forceinline__ float2 begin(const Scalars& s, const Work& work, Quad* kept) {
  float2 own{};
  with_type(work.gradient, work.gradient_type, [&](auto gradient) {
    const State<kWidth, 4> state(work.state, s.seed);
    const bool commits = kWidth == Width::fp32 || work.kept;
    const int count = work.count;
#pragma unroll 1
    for (int i = threadIdx.x * 4; i < state.count(); i += kStride) {
      const auto [p, u] = advance<Rule::lamb>(s, state, gradient, count, i, commits);
      kept[i / 4] = u;
      own.x += squares(p, work.norm_type), own.y += squares(u);
    }
  });
  return own;
}

template <Width kWidth>
__global__ void __launch_bounds__(kLambThreads, kBlocksPerSm)
    lamb_kernel(DeviceTable table, Norms* shared_norms, int slots) {
  extern __shared__ Quad kept[][kChunk / 4];  // each thread reads back only what it wrote
  __shared__ Plan plan;
  __shared__ float2 of_warp[kWarps];
  if (threadIdx.x == 0) plan.next.kept = false, plan.next.group = -1;
  __syncthreads();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Planner make_plan;
  while (true) {
    if (warp == 1) make_plan(table, slots, plan);  // while warp 0 publishes
    __syncthreads();
    if (plan.done) return;
    for (unsigned ready = plan.ready; ready; ready &= ready - 1)
      apply<kWidth>(plan.held[__ffs(ready) - 1], kept[__ffs(ready) - 1]);
    const int chunk = plan.next.chunk, segment = plan.next.segment;
    const bool adapt = plan.next.adapt;
    float2 own = begin<kWidth>(plan.scalars, plan.next, kept[plan.slot]);
    own = {warp_sum(own.x), warp_sum(own.y)};
    if (lane == 0) of_warp[warp] = own;
    __syncthreads();
    if (warp == 0 && adapt)
      publish(table, chunk, segment, lane < kWarps ? of_warp[lane] : float2{}, shared_norms);
  }
}

template <Width kWidth>
__global__ void __launch_bounds__(kThreads, 4)
    second_pass_kernel(DeviceTable table, const Norms* shared_norms) {
  const Chunk chunk(table, table.second_pass[blockIdx.x]);
  const Segment& segment = table.segments[chunk.segment_index];
  const Scalars s = table.scalars[segment.group];
  if (s.skipped) return;
  const float rate = segment.shared_row >= 0
                         ? rate_for(table, segment, shared_norms[segment.shared_row])
                         : rate_in(table.rates[chunk.segment_index]);
  if constexpr (kWidth != Width::fp32) {
    update_chunk<Rule::lamb, kWidth>(table, chunk, s, rate);
  } else {
    const State<kWidth, 4> state({segment, chunk}, s.seed);
    for (int i = threadIdx.x * 4; i < chunk.count; i += kThreads * 4) {
      const Quad p = state.decoded(state.template fetch_p<false>(i));
      const Quad m = state.fetch_m(i).decoded(), v = state.fetch_v(i).decoded();
      Quad u;
#pragma unroll
      for (int k = 0; k < 4; ++k)
        u.at[k] = mul_add(s.decay, p.at[k], adam_direction(s, m.at[k], v.at[k]));
      state.put_p(i, descended(p, u, rate));
    }
  }
}

// How many blocks are resident at once on the current GPU, and how many slots each has.
struct Residency {
  void (*kernel)(DeviceTable, Norms*, int);
  int blocks, slots;
  explicit Residency(Width width)
      : kernel(with_width(width, [](auto known) { return &lamb_kernel<known.value>; })) {
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, kernel), "lamb");
    const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                     static_cast<int>(code.sharedSizeBytes);
    slots = std::min(room / kSlotBytes, kMostSlots);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               slots * kSlotBytes),
          "lamb's shared memory");
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, kLambThreads,
                                                        slots * kSlotBytes),
          "lamb's occupancy");
    blocks *= multiprocessors();
  }
};

}  // namespace

int lamb_slots(Width width) {
  const Residency resident(width);
  return resident.blocks * resident.slots;
}

void launch_lamb(DeviceTable table, Norms* shared_norms, Address stream) {
  Residency resident(table.width);
  void* arguments[] = {&table, &shared_norms, &resident.slots};
  check(cudaLaunchCooperativeKernel(resident.kernel, std::min(table.chunks, resident.blocks),
                                    kLambThreads, arguments, resident.slots * kSlotBytes,
                                    as_stream(stream)),
        "lamb");
}

void finish_lamb(const Table& table, Address shared_norms, Address stream) {
  const DeviceTable& device = table.device();
  if (device.second_pass_chunks == 0) return;
  const auto kernel =
      with_width(device.width, [](auto width) { return &second_pass_kernel<width.value>; });
  kernel<<<device.second_pass_chunks, kThreads, 0, as_stream(stream)>>>(
      device, as<const Norms>(shared_norms));
  check_launch("lamb second pass");
}

}  // namespace stepgraph
