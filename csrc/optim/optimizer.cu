// The start of every fused update, and those that need no norms of tensors: Adam, AdamW and SGD.
// The formulas are in update.cuh.
#include "optim/update.cuh"

namespace stepgraph {
namespace {

// One block: the norm, the skip, the clip, the bias corrections; and it rewinds the counters.
__global__ void __launch_bounds__(kNormPartials)
    prepare_kernel(DeviceTable table, Options options, const Settings* settings,
                   const double* partials, const float* factor, const double* lr,
                   const std::int64_t* step, float* norm_out, bool* skipped_out,
                   Norms* shared_norms, int shared_rows) {
  for (int i = threadIdx.x; i < table.segment_count; i += blockDim.x)
    table.arrived[i] = 0, table.rates[i] = 0;
  for (int i = threadIdx.x; i < shared_rows; i += blockDim.x) shared_norms[i] = {};
  const float norm = static_cast<float>(sqrt(block_sum(partials[threadIdx.x])));
  const bool skipped = !isfinite(norm * norm);
  for (int group = threadIdx.x; group < table.groups; group += blockDim.x) {
    const Settings own = settings[group];
    const std::int64_t count = step[options.own_steps ? group : 0];
    const double t = static_cast<double>(count + 1);
    Scalars s;
    s.lr = *lr * own.lr_scale;
    s.factor = factor ? *factor : 1.f;
    s.clip = options.max_norm > 0
                 ? fminf(1.f, static_cast<float>(options.max_norm) / (norm + 1e-6f))
                 : 1.f;
    s.decay = own.weight_decay;
    s.beta1 = own.beta1, s.rest1 = 1 - own.beta1, s.unbias1 = 1 / (1 - pow(own.beta1, t));
    s.beta2 = own.beta2, s.rest2 = 1 - own.beta2, s.unbias2 = 1 / (1 - pow(own.beta2, t));
    s.eps = own.eps;
    s.seed = Draws::seed_for(count);
    s.nesterov = options.nesterov;
    s.skipped = skipped || count < 0;
    table.scalars[group] = s;
  }
  if (threadIdx.x == 0) *table.ticket = 0, *norm_out = norm, *skipped_out = skipped;
}

template <Rule kRule, Width kWidth>
__global__ void __launch_bounds__(kThreads, 4) elementwise_kernel(DeviceTable table) {
  const Chunk chunk(table, blockIdx.x);
  const Scalars s = table.scalars[table.segments[chunk.segment_index].group];
  if (!s.skipped) update_chunk<kRule, kWidth>(table, chunk, s, static_cast<float>(s.lr));
}

}  // namespace

void update(const Table& table, Options options, Address settings, Address norm_partials,
            Address factor, Address lr, Address step, Address norm, Address skipped,
            Address shared_norms, int shared_rows, Address stream) {
  DeviceTable device = table.device();
  Norms* shared = as<Norms>(shared_norms);
  const cudaStream_t on = as_stream(stream);
  prepare_kernel<<<1, kNormPartials, 0, on>>>(
      device, options, as<const Settings>(settings), as<const double>(norm_partials),
      as<const float>(factor), as<const double>(lr), as<const std::int64_t>(step), as<float>(norm),
      as<bool>(skipped), shared, shared_rows);
  check_launch("prepare");
  if (device.chunks == 0) return;
  if (options.rule == Rule::lamb) return launch_lamb(device, shared, stream);
  const auto kernel = with_width(device.width, [&](auto width) {
    return options.rule == Rule::adam    ? elementwise_kernel<Rule::adam, width.value>
           : options.rule == Rule::adamw ? elementwise_kernel<Rule::adamw, width.value>
                                         : elementwise_kernel<Rule::sgd, Width::fp32>;
  });
  kernel<<<device.chunks, kThreads, 0, on>>>(device);
  check_launch("update");
}

}  // namespace stepgraph
