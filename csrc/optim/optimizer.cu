// The start of every fused update, and those that need no norms of tensors: Adam, AdamW and SGD.
// The formulas are in update.cuh.
#include "optim/update.cuh"

namespace stepgraph {
namespace {

// One block: the norm, the skip, the clip, the bias corrections; and it rewinds the counters.
__global__ void __launch_bounds__(kNormPartials)
    prepare_kernel(DeviceTable table, Options options, const double* partials, const float* factor,
                   const double* lr, const std::int64_t* step, float* norm_out, bool* skipped_out,
                   Norms* shared_norms, int shared_rows) {
  for (int i = threadIdx.x; i < table.segment_count; i += blockDim.x)
    table.arrived[i] = 0, table.rates[i] = 0;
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
    for (int i = threadIdx.x * 4; i < chunk.count; i += kThreads * 4) {
      const Operands x = state.read<kRule>(gradient, i, chunk.count);
      state.apply(i, x.p, state.advance<kRule>(s, i, x), rate);
    }
  });
}

}  // namespace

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
  if (options.rule == Rule::lamb) return launch_lamb(device, shared, stream);
  const auto kernel = options.rule == Rule::adam    ? elementwise_kernel<Rule::adam>
                      : options.rule == Rule::adamw ? elementwise_kernel<Rule::adamw>
                                                    : elementwise_kernel<Rule::sgd>;
  kernel<<<device.chunks, kThreads, 0, on>>>(device);
  check_launch("update");
}

}  // namespace stepgraph
