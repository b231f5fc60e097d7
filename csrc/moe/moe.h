// A mixture of experts: which rows of the experts' buffer each token goes to, and the moves there
// and back. Nothing uses atomics, so every result is the same on every run.
#pragma once

#include "common/api.h"

namespace stepgraph {

// Each token makes k choices. Expert e owns the buffer's rows from e * capacity.
struct Routing {
  std::int64_t tokens;
  int experts, k;
  std::int64_t capacity;
};

// What a token's weights are a softmax over: all experts, its choices, or those that were kept.
enum class Renormalize { none, before, after };

struct Route {
  Address logits;   // float [tokens][experts]
  Address weights;  // float [tokens][k]
  Address chosen;   // int32 [tokens][k]: the experts, best first
  Address rows;     // int64 [tokens][k], with -1 for a dropped choice
  Address slopes;   // float [experts]: the auxiliary loss is the sum of probability * slope
  Renormalize renormalize;
};

// How many four-byte words of scratch moe_route needs.
std::int64_t moe_route_scratch(Routing shape);

// Fills the route, and the buffer as moe_scatter does. The width may be 0, for the route alone.
// load is int64 [experts], before drops. The first `counted` choices enter `aux`, a float.
void moe_route(Routing shape, Route route, int counted, std::int64_t width, Dtype dtype,
               Address tokens, Address buffer, Address load, Address aux, Address scratch,
               Address stream);
void moe_route_backward(Routing shape, Route route, std::int64_t width, Dtype dtype,
                        Address dweights, Address daux, Address dbuffer, Address dlogits,
                        Address dtokens, Address stream);

// buffer[row] = weight * tokens[token], and zeros in the rows beyond each expert's load. Absent
// weights are 1. If `other` is given, dots[token][choice] = tokens[token] . other[row].
void moe_scatter(Routing shape, std::int64_t width, Dtype dtype, Address tokens, Address rows,
                 Address load, Address weights, Address other, Address buffer, Address dots,
                 Address stream);

// tokens[token] = the sum of weight * buffer[row] over its choices. Absent weights are 1.
void moe_gather(Routing shape, std::int64_t width, Dtype dtype, Address buffer, Address rows,
                Address weights, Address tokens, Address stream);

}  // namespace stepgraph
