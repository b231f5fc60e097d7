// The types that cross from Python. Tensors and streams arrive as plain addresses, so the
// extension does not link libtorch and one build serves every torch release.
#pragma once

#include <cstdint>
#include <string>

namespace stepgraph {

using Address = std::uintptr_t;

enum class Dtype : std::uint8_t { f32, f16, bf16 };

// Why the kernels cannot run on the current device; empty if they can.
std::string why_unusable();

// Whether this build has the kernels that need sm_90a, for the current device.
bool has_hopper();

}  // namespace stepgraph
