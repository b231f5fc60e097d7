// Attention's backward with five products, after FlashAttention-3 (Shah et al., 2024), for long
// sequences with no mask but causality. Its matrices are transposed: rows are keys.
//
// A block stays on its multiprocessor, and does one job after another (attention_relay.cuh). Each
// of its groups owns a tile of keys, and sums their dk and dv. It leaves its d_scores in shared
// memory, and a step later the groups take turns to make a panel of dq from those of all. That
// delay lets them drift apart, so that one multiplies while another is at its exponentials.
//
// A last group has few registers. One of its warps loads, one waits for the block's turn to add to
// dq, and one tells the next job when it has.
#include "attention/attention_relay.cuh"
#include "sm90/products.cuh"

#if !STEPGRAPH_HOPPER
#pragma nv_diag_suppress declared_but_not_referenced  // the kernel is empty
#endif

namespace stepgraph::attention {
namespace {

template <int panels, bool dropout>
struct LongPlan {
  static constexpr int kPanels = panels, kGroups = panels == 1 ? 3 : 2, kStages = 3;
  static constexpr int kWorkers = kGroups * kGroupThreads, kThreads = kWorkers + kGroupThreads;
  static constexpr int kRegisters = panels == 1 ? 160 : 232, kFewRegisters = panels == 1 ? 32 : 40;
  static constexpr bool kDropout = dropout;

  static STEPGRAPH_INLINE bool makes_dq(int group, unsigned step) {
    return kPanels == kGroups || step % kGroups == group;
  }
};

struct LongArguments : BackwardArguments {
  Relay relay;
};

// A barrier for each of the last kCount uses of something. All threads of a side arrive.
template <int kCount>
struct Signal {
  Barrier barriers[kCount];

  STEPGRAPH_INLINE void start(int arrivals) {
    for (Barrier& barrier : barriers) barrier.start(arrivals);
  }
  STEPGRAPH_INLINE Barrier& operator[](unsigned use) { return barriers[use % kCount]; }
  STEPGRAPH_INLINE void wait(unsigned use) { (*this)[use].wait(use / kCount); }
  // For the use that had this barrier before, if there was one.
  STEPGRAPH_INLINE void wait_before(unsigned use) { (*this)[use].wait(use / kCount + 1); }
};

template <typename P>
struct LongShared {
  Panel k[P::kGroups][P::kPanels], v[P::kGroups][P::kPanels];
  Panel q[P::kStages][P::kPanels], d_out[P::kStages][P::kPanels];
  Panel d_scores[P::kGroups][P::kGroups];  // [step][group]
  Panel leaving[P::kGroups][1];            // a gradient on its way out
  PlainNotes notes[P::kStages];
  Job<P::kGroups> job;
  Signal<1> job_loaded, job_read;  // with its k and v
  Signal<P::kStages> stage_loaded, stage_read;
  Signal<P::kGroups> scores_written, scores_read;
  Signal<3> may_add, added, reported;  // a step's dq
};

STEPGRAPH_INLINE void prefetch(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

template <typename P>
STEPGRAPH_INLINE void load_jobs(const LongArguments& a, LongShared<P>& shared) {
  const Problem& p = a.p;
  for (unsigned jobs = 0, step = 0;; ++jobs) {
    const auto job = Job<P::kGroups>::draw(a, a.relay);
    const int key_head = unsigned(job.head) / a.d.splits, first = job.turn * P::kGroups;
    const auto announce = [&] {
      shared.job_read.wait_before(jobs);
      if (!elected()) return;
      Barrier& landed = shared.job_loaded[jobs];
      shared.job = job;
      if (job.count <= 0) return landed.arrive();
      landed.arrive_expecting(2 * sizeof(shared.k));
#pragma unroll 1
      for (int i = 0; i < P::kGroups; ++i) {
        load_tile(shared.k[i], a.k, first + i, key_head, job.batch, landed);
        load_tile(shared.v[i], a.v, first + i, key_head, job.batch, landed);
      }
    };
    if (job.count <= 0) announce();
    if (job.count < 0) return;
    if (job.count > 0 && elected()) {
#pragma unroll 1
      for (int i = 0; i < P::kGroups * P::kPanels; ++i) {
        const int row = (first + i / P::kPanels) * kTile;
        const int4 at = {i % P::kPanels * 64, row, key_head, job.batch};
        prefetch(a.k, at), prefetch(a.v, at);
      }
    }
    const unsigned start = step;
    job.walk(p, a.relay, [&](Stop stop) {
      shared.stage_read.wait_before(step);
      if (elected()) {
        const int stage = step % P::kStages;
        Barrier& landed = shared.stage_loaded[step];
        landed.arrive_expecting(2 * sizeof(shared.q[0]) + sizeof(PlainNotes));
        load_tile(shared.q[stage], a.q, stop.tile, stop.head, job.batch, landed);
        load_tile(shared.d_out[stage], a.d_out, stop.tile, stop.head, job.batch, landed);
        const auto* notes = as<const PlainNotes>(a.d.scratch) + job.line_of(p, stop);
        start_load(shared.notes[stage], notes, landed);
      }
      if (step++ == start) announce();  // its first stage is free before the last job's keys are
    });
  }
}

// Calls body(job, stop, step) for all steps of the block.
template <typename P, typename Body>
STEPGRAPH_INLINE void follow_jobs(const LongArguments& a, LongShared<P>& shared, Body body) {
  for (unsigned jobs = 0, step = 0;; ++jobs) {
    shared.job_loaded.wait(jobs);
    const auto job = shared.job.agreed_on();
    shared.job_read[jobs].arrive();
    if (job.count < 0) return;
    job.walk(a.p, a.relay, [&](Stop stop) { body(job, stop, step++); });
  }
}

template <typename T, typename P>
class Worker {
 public:
  STEPGRAPH_INLINE Worker(const LongArguments& a, LongShared<P>& shared, int group)
      : a(a), p(a.p), shared(shared), group(group) {}

  STEPGRAPH_INLINE void work() {
    for (unsigned jobs = 0;; ++jobs) {
      shared.job_loaded.wait(jobs);
      job = shared.job.agreed_on();
      if (job.count < 0) return;
      do_job(shared.job_read[jobs]);
    }
  }

 private:
  using Sums = Accumulator[P::kPanels];

  STEPGRAPH_INLINE int own_tile() const { return job.turn * P::kGroups + group; }
  STEPGRAPH_INLINE int own_panel() const { return group % P::kPanels; }

  STEPGRAPH_INLINE void do_job(Barrier& keys_read) {
    Sums dk = {}, dv = {};
    job.walk(p, a.relay, [&](Stop stop) {
      shared.stage_loaded.wait(step);
      if (group < stop.seen) {
        multiply(stop, dk, dv);
      } else {
        share({});
      }
      shared.stage_read[step].arrive();
      if (owed.seen) settle(nullptr);
      owed = stop;
      if (!P::makes_dq(group, step++)) owed.seen = 0;
    });
    owed.seen ? settle(&keys_read) : keys_read.arrive();
    owed.seen = 0;
    if (own_tile() >= p.key_tiles) return;
#pragma unroll
    for (int i = 0; i < P::kPanels; ++i) {
      store(dk[i], kOfKeys, job.head, own_tile(), i);
      store(dv[i], kOfValues, job.head, own_tile(), i);
    }
  }

  STEPGRAPH_INLINE void add(Sums& sums, const Operand& x, const Panel (&tile)[P::kPanels]) {
    if constexpr (P::kPanels == 2)
      matmul::multiply_add_wide<T>(sums, x, tile);
    else
      multiply_add<T>(sums, x, tile);
  }

  STEPGRAPH_INLINE void multiply(Stop stop, Sums& dk, Sums& dv) {
    const int stage = step % P::kStages, tile = own_tile();
    const PlainNotes& notes = shared.notes[stage];
    Accumulator x, dx;
    begin_products();
    multiply_transposed<T>(x, shared.k[group], shared.q[stage]);
    end_products();
    multiply_transposed<T>(dx, shared.v[group], shared.d_out[stage]);
    end_products();
    await_products<1>(x);
    if (code_without_map(p, stop.tile, tile) != kWhole) {
      const auto allowed = [&](int row) {
        return p.map.reachable<true>(tile * kTile + row, stop.tile * kTile);
      };
      Bits::of_rows(allowed).fill_others(x, -INFINITY);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i)
      x.at[i] = weight_of<false>(p, x.at[i], 0, notes.own(notes.log_sums, i));
    await_products(dx);
    const Tags tags(P::kDropout ? p.seed : 0, job.batch * p.heads + stop.head);
    notes.differentiate(x, dx, P::kDropout, tags.of_keys(tile * kTile + own_row()), p.threshold);
    Operand weights = rounded<T>(x), d_scores = rounded<T>(dx);

    const auto start_sums = [&] {
      begin_products(weights, d_scores, dk, dv);
      add(dv, weights, shared.d_out[stage]);
      add(dk, d_scores, shared.q[stage]);
      end_products();
      share(d_scores);
    };
    if (owed.seen && !job.is_last_at(owed)) {  // its dq leaves while the sums run
      Accumulator dq;
      start_dq(dq);
      start_sums();
      await_products<1>(dq);
      shared.scores_read[step - 1].arrive();
      pass_on(dq);
      await_products(dk, dv);
    } else {
      start_sums();
      await_products(dk, dv);
    }
  }

  STEPGRAPH_INLINE void share(const Operand& d_scores) {
    shared.scores_read.wait_before(step);
    write(shared.d_scores[step % P::kGroups][group], d_scores);
    publish();
    shared.scores_written[step].arrive();
  }

  // Keys that the queries do not see may hold anything, so their d_scores, zeros, stand in for
  // them.
  STEPGRAPH_INLINE void start_dq(Accumulator& dq) {
    const auto& d_scores = shared.d_scores[(step - 1) % P::kGroups];
    shared.scores_written.wait(step - 1);
    begin_products();
#pragma unroll
    for (int i = 0; i < P::kGroups; ++i) {
      const Panel& keys = i < owed.seen ? shared.k[i][own_panel()] : d_scores[i];
      transposed_multiply<T>(dq, d_scores[i], keys, i > 0);
    }
    end_products();
  }

  STEPGRAPH_INLINE PanelSum& owed_sum() const {
    return a.relay.sums[job.line_of(p, owed) * P::kPanels + own_panel()];
  }

  STEPGRAPH_INLINE void pass_on(const Accumulator& dq) {
    PanelSum& sum = owed_sum();
    const auto piece = [&](int i) {
      return float4{dq.at[i], dq.at[i + 1], dq.at[i + 2], dq.at[i + 3]};
    };
    shared.may_add.wait(step - 1);
    if (job.turn > 0) {
#pragma unroll
      for (int i = 0; i < 32; i += 4) add_to(sum.own(i), piece(i));
    } else {
#pragma unroll
      for (int i = 0; i < 32; i += 4) __stcg(&sum.own(i), piece(i));
    }
    shared.added[step - 1].arrive();
    owed.seen = 0;
  }

  // Makes the panel of dq that is owed, with nothing beside it. It may be the last to read the
  // keys.
  STEPGRAPH_INLINE void settle(Barrier* keys_read) {
    const bool is_last = job.is_last_at(owed);
    Accumulator dq;
    start_dq(dq);
    float4 earlier[8] = {};
    if (is_last) {
      shared.may_add.wait(step - 1);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (job.turn > 0) earlier[i] = __ldcg(&owed_sum().own(4 * i));
    }
    await_products(dq);
    shared.scores_read[step - 1].arrive();
    if (keys_read) keys_read->arrive();
    if (!is_last) return pass_on(dq);
    shared.added[step - 1].arrive();
#pragma unroll
    for (int i = 0; i < 32; ++i) dq.at[i] += (&earlier[i / 4].x)[i % 4];
    store(dq, kOfQueries, owed.head, owed.tile, own_panel());
  }

  enum Gradient { kOfQueries, kOfKeys, kOfValues };

  // A panel of a gradient. The copy engine would keep the group waiting for its room.
  STEPGRAPH_INLINE void store(Accumulator& x, Gradient which, int head, int tile, int panel) {
    auto& staged = shared.leaving[group];
    const float factor = which == kOfValues ? p.keep_scale : p.scale * p.keep_scale;
#pragma unroll
    for (float& value : x.at) value *= factor;
    write(staged[0], rounded<T>(x));
    __syncwarp();
    const Heads& target = which == kOfQueries ? a.d.q : which == kOfKeys ? a.d.k : a.d.v;
    const int piece = threadIdx.x % 8, column = 64 * panel + 8 * piece;
    const int first = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 8;
    const bool inside = column < (which == kOfValues ? p.value_width : p.width);
    const int rows = inside ? (which == kOfQueries ? p.queries : p.keys) - tile * kTile : 0;
    T* at = as<T>(target.at) + job.batch * target.batch + head * target.head +
            (tile * kTile + first) * target.position + column;
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const uint4 values = staged[0].pieces[first + i][piece ^ (first + i) % 8];
      if (first + i < rows) *reinterpret_cast<uint4*>(at + i * target.position) = values;
    }
    __syncwarp();
    if (!a.d.partials) return;
    publish();
    sync_group(group);
    const int before = which == kOfQueries ? 0 : p.heads + (which == kOfValues) * p.key_heads;
    sum_columns<T>(staged, a, job.batch, tile, before + head, 64 * panel);
    sync_group(group);
  }

  const LongArguments& a;
  const Problem& p;
  LongShared<P>& shared;
  const int group;
  Job<P::kGroups> job;
  unsigned step = 0;  // counts through all jobs
  Stop owed = {};     // the step before, if this group has yet to make a panel of its dq
};

template <typename T, typename P>
__global__ void __launch_bounds__(P::kThreads, 1)
    attention_long_kernel(const __grid_constant__ LongArguments a) {
#if STEPGRAPH_HOPPER
  auto& shared = shared_memory<LongShared<P>>();
  if (threadIdx.x == 0) {
    constexpr int kReaders = P::kPanels * kGroupThreads;  // of a step's d_scores
    shared.job_loaded.start(1), shared.job_read.start(P::kWorkers + 2 * 32);
    shared.stage_loaded.start(1), shared.stage_read.start(P::kWorkers);
    shared.scores_written.start(P::kWorkers), shared.scores_read.start(kReaders);
    shared.may_add.start(32), shared.added.start(kReaders), shared.reported.start(32);
    publish();
  }
  __syncthreads();
  await_earlier_kernels();
  const int warp = own_warp();
  if (warp / 4 == P::kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(P::kFewRegisters));
    if (warp % 4 == 3) {
      load_jobs(a, shared);
    } else if (warp % 4 == 2) {
      follow_jobs(a, shared, [&](auto job, Stop stop, unsigned step) {
        shared.reported.wait_before(step);
        await_count(a.relay.counters + job.line_of(a.p, stop), job.turn);
        shared.may_add[step].arrive();
      });
    } else if (warp % 4 == 1) {
      follow_jobs(a, shared, [&](auto job, Stop stop, unsigned step) {
        shared.added.wait(step);
        shared.reported[step].arrive();
        if (!job.is_last_at(stop) && elected())
          raise_count(a.relay.counters + job.line_of(a.p, stop));
      });
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(P::kRegisters));
    Worker<T, P>(a, shared, warp / 4).work();
  }
#endif
}

// Writes the notes of a tile of queries, and resets the relay.
template <typename T, int kPanels>
__global__ void __launch_bounds__(kGroupThreads)
    attention_notes_kernel(const __grid_constant__ LongArguments a) {
  const Problem& p = a.p;
  const Place place(p.heads);
  await_earlier_kernels();
  const auto line = std::int64_t{place.index} * p.query_tiles + place.turn;
  if (threadIdx.x == 0) a.relay.counters[line] = 0;
  if (line == 0 && threadIdx.x == 0) *a.relay.tickets = 0;
  const Tags tags(p.seed, place.index);
  PlainNotes& notes = as<PlainNotes>(a.d.scratch)[line];
  float offsets[2], log_sums[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row() + 8 * half;
    log_sums[half] = as<const float>(p.log_sums)[line * kTile + row];
    offsets[half] = output_product<T, kPanels>(a, place, place.turn * kTile + row);
  }
  if (own_column() != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = own_row() + 8 * half, slot = notes.slot(row);
    notes.log_sums[slot] = log_sums[half];
    notes.offsets[slot] = __fdividef(offsets[half], p.keep_scale);
    notes.tags[slot] = tags.of_query(place.turn * kTile + row);
  }
}

template <typename T, typename P>
void launch_long(const BackwardArguments& given, Address stream) {
  static_assert(sizeof(LongShared<P>) <= 227 << 10);
  const Problem& p = given.p;
  const auto lines = std::int64_t{p.batches} * p.heads * p.query_tiles;
  const int heads = p.batches * p.key_heads * given.d.splits;
  Relay relay;
  relay.sums = as<PanelSum>(given.d.relay);
  relay.counters = reinterpret_cast<unsigned*>(relay.sums + lines * P::kPanels);
  relay.tickets = relay.counters + lines;
  relay.turns = ceil_div(p.key_tiles, P::kGroups);
  relay.members = p.sharing / given.d.splits;
  // A small lot's sums stay in the L2 cache, but the last lot must hide its own longest jobs.
  const int jobs = heads * relay.turns, least = (p.map.causal ? 4 : 2) * multiprocessors();
  relay.lot = ceil_div(heads, std::clamp(jobs / least, 1, heads));
  const LongArguments a{given, relay};
  launch_early("attention", attention_notes_kernel<T, P::kPanels>,
               dim3(p.batches * p.heads, p.query_tiles), kGroupThreads, stream, a);
  launch_blocks<LongShared<P>>(attention_long_kernel<T, P>, std::min(jobs, multiprocessors()),
                               P::kThreads, a, stream);
}

template <typename T>
void launch_long(const BackwardArguments& a, Address stream) {
  if (std::max(a.p.width, a.p.value_width) > 64)
    return launch_long<T, LongPlan<2, false>>(a, stream);
  if (a.p.seed) return launch_long<T, LongPlan<1, true>>(a, stream);
  launch_long<T, LongPlan<1, false>>(a, stream);
}

}  // namespace

void long_backward(const BackwardArguments& a, Address stream) {
  const int widest = a.p.seed ? 64 : 128;
  if (a.p.map.codes || a.p.changes.any || std::max(a.p.width, a.p.value_width) > widest)
    throw std::invalid_argument("attention: this form cannot sum dq in a relay");
  a.p.dtype == Dtype::f16 ? launch_long<__half>(a, stream) : launch_long<__nv_bfloat16>(a, stream);
}

}  // namespace stepgraph::attention
