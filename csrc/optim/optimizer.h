// The host interface of the multi-tensor kernels: segments.cu, optimizer.cu and lamb.cu.
#pragma once

#include <string>
#include <vector>

#include "common/api.h"

namespace stepgraph {

constexpr int kChunk = 8192;         // elements that one block handles at a time
constexpr int kNormPartials = 1024;  // fixed, so that a norm has the same bits on every GPU

// Of the moments, and of what a split master holds beyond its copy: see encodings.cuh.
enum class Width : std::uint8_t { fp32, bf16, int8 };

// A run of elements within one tensor. Its state is 16-byte aligned and padded with zeros to a
// multiple of 32 elements. Its gradient need be neither.
struct Segment {
  Address master, m, v, copy, m_exponents, v_exponents;  // 0 where there is none
  std::int64_t count;
  std::int64_t first;   // its place in the tensor
  std::int64_t offset;  // where `gather` puts it
  int group;            // its row of Settings
  int shared_row;       // its row in the norms that ranks sum, or -1 if this rank holds it whole
  Dtype gradient_type, copy_type, norm_type;
  Width width;   // the same in all of a table
  bool split;    // the master is the copy and a correction; otherwise it is fp32
  bool adapt;    // LAMB's trust ratio applies
  bool counted;  // this rank adds it to sums over ranks
  // Set by Table:
  int first_chunk, chunks;
  int second_pass_chunks;  // LAMB applies its first so many chunks in the second pass
};

struct alignas(16) Norms {
  double parameter, update;  // squared
};

// A group's hyperparameters. They lie on the device, so a captured update follows a schedule.
struct Settings {
  double lr_scale, weight_decay, beta1, beta2, eps;
};

// What every block that updates a group needs, worked out once.
struct Scalars {
  double lr;
  float factor, clip, decay;
  float beta1, beta2, rest1, rest2;  // rest = 1 - beta
  float unbias1, unbias2, eps;
  unsigned seed;  // of the stochastic rounding
  bool nesterov, skipped;
};

// A table as kernels see it.
struct DeviceTable {
  const Segment* segments;
  const int* segment_of_chunk;
  const int* second_pass;  // the chunks that it applies
  Address* gradients;
  Norms* chunk_norms;
  int* arrived;          // for each segment: how many chunks have published their norms
  std::uint64_t* rates;  // for each segment: 0, then a flag over the bits of lr * r
  int* ticket;
  Scalars* scalars;  // for each group
  int groups, segment_count, chunks, second_pass_chunks;
  Width width;
};

// Lets one launch reach many tensors. The caller copies `image` to the device, keeps it alive,
// and calls `place` with its address. No method allocates or synchronizes, so all can be captured.
class Table {
 public:
  explicit Table(std::vector<Segment> segments);
  const std::string& image() const { return image_; }
  void place(Address base);
  const DeviceTable& device() const { return device_; }

  void set_gradients(const std::vector<Address>& gradients, Address stream) const;
  // partials[kNormPartials] (float64) sum to that of (gradient * factor)^2 over counted segments.
  void squared_norm(Address factor, Address partials, Address stream) const;
  // flat[offset...] = or += gradient * factor
  void gather(Address flat, Address factor, bool add, Address stream) const;

 private:
  std::string image_;
  DeviceTable device_{};  // holds offsets into the image until it is placed
};

enum class Rule { lamb, adam, adamw, sgd };

struct Options {
  Rule rule;
  bool nesterov;
  double max_norm;  // 0 for no clip
  bool own_steps;   // `step` has a count for each group, which is -1 to leave that one alone
};

// How many chunks the one-pass LAMB kernel can keep on the chip at once.
int lamb_slots(Width width);

// Writes `norm` and `skipped`, and updates. For LAMB, the chunks of the second pass wait for
// finish_lamb, and `shared_norms[shared_rows]` gets this rank's part of the norms that span ranks.
void update(const Table& table, Options options, Address settings, Address norm_partials,
            Address factor, Address lr, Address step, Address norm, Address skipped,
            Address shared_norms, int shared_rows, Address stream);

// LAMB's second pass, given the shared norms summed over all ranks.
void finish_lamb(const Table& table, Address shared_norms, Address stream);

}  // namespace stepgraph
