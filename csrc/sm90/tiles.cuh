// How matmul.cuh cuts a product into tiles, and in which order its blocks take them.
#pragma once

#include <algorithm>

#include "sm90/hopper.cuh"

namespace stepgraph::matmul {

using namespace hopper;

constexpr int kSide = 64;  // of a panel
constexpr int kCluster = 2, kGroups = 2, kGroupWarps = 4, kWarpRows = kSide / kGroupWarps;

// A group multiplies kDown x kAcross panels. Groups that take turns have tiles of their own, and
// one's epilogue hides behind the other's products. Otherwise they share B, which loads less.
template <int kDown_, int kAcross_, bool kTurns_, int kStages_, int kBuffers_ = 2>
struct Plan {
  static constexpr int kDown = kDown_, kAcross = kAcross_, kStages = kStages_, kBuffers = kBuffers_;
  static constexpr bool kTurns = kTurns_;
  static constexpr int kBlockDown = kTurns ? kDown : kGroups * kDown;
  static constexpr int kClusterRows = kCluster * kBlockDown * kSide, kColumns = kAcross * kSide;
  using Tile = Accumulator[kDown][kAcross];
};

using TurnsPlan = Plan<2, 2, true, 6>;
using WidePlan = Plan<1, 4, false, 4>;  // for long sums, beside which an epilogue hardly counts

// A row-major matrix in device memory. The pitch is a multiple of 8 elements.
struct Stored {
  Address at;
  int rows, width, pitch;
};

// D = A B^T + tail_a tail_b^T, where the tail may be absent. An epilogue may also write to
// `second`.
struct Matrices {
  Stored a, b, d, tail_a, tail_b, second;
};

// A size that the host knows, or one that an earlier kernel left on the device.
struct Size {
  int most;
  const int* actual = nullptr;
  __device__ int get() const { return actual ? *actual : most; }
};

// B's columns as two runs, which start here. A tile then takes half of its own from each.
struct Runs {
  int first = 0, second = 0;

  // The column of B that lies `offset` into the tile that starts at `column`.
  template <typename P>
  STEPGRAPH_INLINE int column_of(int column, int offset) const {
    constexpr int kHalf = P::kColumns / 2;
    if (P::kAcross % 2 || first == second) return column + offset;
    return column / 2 + offset % kHalf + (offset < kHalf ? first : second);
  }
};

struct Shape {
  Size rows;
  int columns;
  Size depth;
  Size splits{1};  // parts of the depth, each with its own result
  Runs runs;
  int tail_depth = 0;
  int band = 0;  // see Schedule; `launch` sets it
};

// Where a group's tile starts.
struct Place {
  int row, column, split;
};

// Neighbours in time share a tile of the larger operand, and go through a band of the smaller one
// that stays in the L2 cache. So the larger leaves memory once for each band.
template <typename P>
class Schedule {
 public:
  __device__ explicit Schedule(const Shape& shape)
      : down_(ceil_div(shape.rows.get(), P::kClusterRows)),
        across_(ceil_div(shape.columns, P::kColumns)),
        main_steps_(ceil_div(shape.depth.get(), kSide)),
        steps_(main_steps_ + ceil_div(shape.tail_depth, kSide)),
        splits_(shape.splits.get()),
        band_(shape.band),
        down_first_(shape.rows.most < shape.columns),
        runs_(shape.runs) {}

  // Those after them belong to the tail.
  STEPGRAPH_INLINE int main_steps() const { return main_steps_; }

  STEPGRAPH_INLINE int column_of(Place place, int offset) const {
    return runs_.template column_of<P>(place.column, offset);
  }

  // Calls body(place, first step, steps) for each tile of this block.
  template <typename Body>
  STEPGRAPH_INLINE void for_each(Body body) const {
    const int tiles = down_ * across_;
    const int smaller = down_first_ ? down_ : across_, larger = down_first_ ? across_ : down_;
    for (int i = blockIdx.x / kCluster; i < tiles * splits_; i += gridDim.x / kCluster) {
      const int split = i / tiles, tile = i % tiles;
      const int start = tile / (band_ * larger) * band_, breadth = min(band_, smaller - start);
      const int within = tile - start * larger;
      const int fast = start + within % breadth, slow = within / breadth;
      const int down = down_first_ ? fast : slow, across = down_first_ ? slow : fast;
      const int row = (down * kCluster + blockIdx.x % kCluster) * P::kBlockDown * kSide;
      const int first = split * steps_ / splits_;
      body(Place{row, across * P::kColumns, split}, first, (split + 1) * steps_ / splits_ - first);
    }
  }

 private:
  int down_, across_, main_steps_, steps_, splits_, band_;
  bool down_first_;
  Runs runs_;
};

inline int clusters() { return multiprocessors() / kCluster; }

// The tiles in a band: what the L2 cache holds, or with longer sums as many as make the clusters
// that run together a square.
template <typename P>
int band_of(const Shape& shape) {
  constexpr std::int64_t kCachedBytes = 16 << 20, kSquare = 2048;
  const int extent = shape.rows.most < shape.columns ? P::kClusterRows : P::kColumns;
  const int tiles = ceil_div(std::min(shape.rows.most, shape.columns), extent);
  const auto most = std::max(kCachedBytes / (2 * shape.depth.most), kSquare) / extent;
  return ceil_div<std::int64_t>(tiles, ceil_div<std::int64_t>(tiles, most));
}

}  // namespace stepgraph::matmul
