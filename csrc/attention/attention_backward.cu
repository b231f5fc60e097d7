// Chooses among the kernels of attention's backward.
//
// The general way is two kernels, for dq and for dk and dv, which each compute the weights. That is
// seven products where one kernel needs five, but no sum passes between blocks.
#include "attention/attention_backward.cuh"

namespace stepgraph {

void attention_backward(const Attention& op, const AttentionGradients& d, Address stream) {
  using namespace attention;
  const auto of_queries = [&](const Heads& x, int width) {
    return tensor_map(op, x, op.heads, op.queries, width);
  };
  const auto of_keys = [&](const Heads& x, int width, int splits = 1) {
    return tensor_map(op, x, op.key_heads * splits, op.keys, width);
  };
  const BackwardArguments arguments{of_queries(op.q, op.width),
                                    of_keys(op.k, op.width),
                                    of_keys(op.v, op.value_width),
                                    of_queries(d.out, op.value_width),
                                    of_queries(d.q, op.width),
                                    of_keys(d.k, op.width, d.splits),
                                    of_keys(d.v, op.value_width, d.splits),
                                    Problem(op),
                                    d};
  if (d.relay) return long_backward(arguments, stream);
  if (is_short(op)) return short_backward(arguments, stream);
  queries_backward(arguments, stream);
  keys_backward(arguments, stream);
}

}  // namespace stepgraph
