// Hopper's asynchronous units, for 64 x 64 panels of 16-bit numbers: the copy engine (TMA), its
// barriers, and the matrix instruction that a group of four warps issues together (wgmma).
#pragma once

#include <cuda.h>

#include "common/common.cuh"

// These instructions exist on sm_90a alone. For other targets, kernels that use them are empty.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define STEPGRAPH_HOPPER 1
#else
#define STEPGRAPH_HOPPER 0
#endif

#define STEPGRAPH_INLINE __device__ __forceinline__

namespace stepgraph::hopper {

constexpr int kGroupThreads = 128;

// Describes a tensor to the copy engine, innermost dimension first. Strides are in bytes, from the
// second dimension on. A box is what one copy moves, laid out as in a Panel.
CUtensorMap encode_map(Address at, int rank, const cuuint64_t* sizes, const cuuint64_t* strides,
                       const cuuint32_t* box, CUtensorMapL2promotion promotion,
                       CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16);

// 64 rows of 128 bytes. The 16-byte piece p of row r lies at p ^ (r % 8), which spreads the banks.
struct alignas(1024) Panel {
  uint4 pieces[64][8];
};

// A group's 64 x 64 matrix. A thread holds the rows own_row() + {0, 8} and, of every 8 columns,
// own_column() + {0, 1}.
struct Accumulator {
  float at[32];
  static constexpr __device__ int half_of(int i) { return i / 2 % 2; }
  static constexpr __device__ int column_of(int i) { return i / 4 * 8 + i % 2; }
};

// The same elements, rounded and in pairs: the left operand of a product.
struct Operand {
  unsigned at[16];
};

STEPGRAPH_INLINE int own_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }
STEPGRAPH_INLINE int own_column() { return threadIdx.x % 4 * 2; }

// The shuffle tells the compiler that the whole warp agrees.
STEPGRAPH_INLINE int own_warp() { return __shfl_sync(0xffffffffu, threadIdx.x / 32, 0); }

STEPGRAPH_INLINE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// True in one thread of the warp.
STEPGRAPH_INLINE bool elected() {
  unsigned chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

STEPGRAPH_INLINE void sync_group(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(kGroupThreads) : "memory");
}

// Makes this thread's writes to shared memory visible to copies and products.
STEPGRAPH_INLINE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when all have arrived and all the bytes that they announced have landed.
class Barrier {
 public:
  STEPGRAPH_INLINE void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  STEPGRAPH_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  STEPGRAPH_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  STEPGRAPH_INLINE void wait(int phase) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        "@!p bra again;}" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }
  STEPGRAPH_INLINE unsigned address() const { return shared_address(&state_); }

 private:
  std::uint64_t state_;
};

// What lies outside the tensor is read as zeros, and not written.
STEPGRAPH_INLINE void start_load(Panel& panel, const CUtensorMap& map, int4 at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(&panel)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(landed.address())
      : "memory");
}

template <typename T>
STEPGRAPH_INLINE void start_load(T& target, const T* source, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&target)),
      "l"(source), "n"(sizeof(T)), "r"(landed.address())
      : "memory");
}

STEPGRAPH_INLINE void start_store(const Panel& panel, const CUtensorMap& map, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          shared_address(&panel)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}

// Returns when this thread's stores no longer need their panels.
STEPGRAPH_INLINE void finish_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Where this thread points when its warp moves columns 16 * step onward as four 8 x 8 matrices.
STEPGRAPH_INLINE unsigned matrix_row(const Panel& panel, int step) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
  return shared_address(&panel.pieces[row][(2 * step + lane / 16) ^ (row % 8)]);
}

STEPGRAPH_INLINE Operand read(const Panel& panel) {
  Operand x;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.at[i]), "=r"(x.at[i + 1]), "=r"(x.at[i + 2]), "=r"(x.at[i + 3])
                 : "r"(matrix_row(panel, i / 4))
                 : "memory");
  }
  return x;
}

STEPGRAPH_INLINE void write(Panel& panel, const Operand& x) {
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(x.at[i]),
                 "r"(x.at[i + 1]), "r"(x.at[i + 2]), "r"(x.at[i + 3]), "r"(matrix_row(panel, i / 4))
                 : "memory");
  }
}

// Products run behind the compiler's back. Pinning keeps it from moving a register's reads and
// writes across their start or end.
STEPGRAPH_INLINE void pin(Accumulator& x) {
#pragma unroll
  for (float& value : x.at) asm volatile("" : "+f"(value)::"memory");
}

STEPGRAPH_INLINE void pin(Operand& x) {
#pragma unroll
  for (unsigned& pair : x.at) asm volatile("" : "+r"(pair)::"memory");
}

template <typename T, int N>
STEPGRAPH_INLINE void pin(T (&several)[N]) {
#pragma unroll
  for (T& one : several) pin(one);
}

template <typename T>
STEPGRAPH_INLINE Operand rounded(const Accumulator& x) {
  Operand y;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float low = x.at[2 * i], high = x.at[2 * i + 1];
    if constexpr (std::is_same_v<T, __half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y.at[i]) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y.at[i]) : "f"(high), "f"(low));
    }
  }
  return y;
}

// A batch of products lies between begin_products and end_products. Name the registers they read.
template <typename... Registers>
STEPGRAPH_INLINE void begin_products(Registers&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

STEPGRAPH_INLINE void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all batches but the last `kPending`. Name the registers they write.
template <int kPending = 0, typename... Registers>
STEPGRAPH_INLINE void await_products(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(registers), ...);
}

// How wgmma names a panel from `offset` bytes on: swizzled by 128 bytes, 1024 bytes for 8 rows.
STEPGRAPH_INLINE std::uint64_t descriptor(const Panel& panel, int offset) {
  constexpr std::uint64_t kLayout = 1ull << 62 | 64ull << 32;
  return kLayout | (shared_address(&panel) / 16 + offset / 16);
}

#define STEPGRAPH_8(mode, d, i)                                                              \
  mode(d.at[i]), mode(d.at[i + 1]), mode(d.at[i + 2]), mode(d.at[i + 3]), mode(d.at[i + 4]), \
      mode(d.at[i + 5]), mode(d.at[i + 6]), mode(d.at[i + 7])
#define STEPGRAPH_WGMMA_AS(types, mode, d, operands, ...)                                     \
  asm volatile(                                                                               \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32" types                                      \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"          \
      " %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}," operands \
      : STEPGRAPH_8(mode, d, 0), STEPGRAPH_8(mode, d, 8), STEPGRAPH_8(mode, d, 16),           \
        STEPGRAPH_8(mode, d, 24)                                                              \
      : __VA_ARGS__)
#define STEPGRAPH_WGMMA(T, ...)                    \
  if constexpr (std::is_same_v<T, __half>) {       \
    STEPGRAPH_WGMMA_AS(".f16.f16", __VA_ARGS__);   \
  } else {                                         \
    STEPGRAPH_WGMMA_AS(".bf16.bf16", __VA_ARGS__); \
  }
#define STEPGRAPH_STEP(a, step) \
  "r"(a.at[4 * step]), "r"(a.at[4 * step + 1]), "r"(a.at[4 * step + 2]), "r"(a.at[4 * step + 3])

// d = a b^T, where both are kPanels panels wide. There is no such product of an Operand: ptxas 13.0
// overwrites the registers of one that a loop reads in every round and nothing reads after it.
template <typename T, int kPanels>
STEPGRAPH_INLINE void multiply_transposed(Accumulator& d, const Panel (&a)[kPanels],
                                          const Panel (&b)[kPanels]) {
#pragma unroll
  for (int i = 0; i < 4 * kPanels; ++i) {
    const auto left = descriptor(a[i / 4], i % 4 * 32), right = descriptor(b[i / 4], i % 4 * 32);
    if (i == 0) {
      STEPGRAPH_WGMMA(T, "=f", d, "%32, %33, 0, 1, 1, 0, 0;", "l"(left), "l"(right))
    } else {
      STEPGRAPH_WGMMA(T, "+f", d, "%32, %33, 1, 1, 1, 0, 0;", "l"(left), "l"(right))
    }
  }
}

// d += a b, where b and d are kPanels panels wide.
template <typename T, int kPanels>
STEPGRAPH_INLINE void multiply_add(Accumulator (&d)[kPanels], const Operand& a,
                                   const Panel (&b)[kPanels]) {
#pragma unroll
  for (int i = 0; i < 4 * kPanels; ++i) {
    const int step = i / kPanels;
    STEPGRAPH_WGMMA(T, "+f", d[i % kPanels], "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;",
                    STEPGRAPH_STEP(a, step), "l"(descriptor(b[i % kPanels], step * 2048)))
  }
}

// d += a^T b, or else d = a^T b
template <typename T>
STEPGRAPH_INLINE void transposed_multiply(Accumulator& d, const Panel& a, const Panel& b,
                                          bool adds) {
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const auto left = descriptor(a, step * 2048), right = descriptor(b, step * 2048);
    if (step == 0 && !adds) {
      STEPGRAPH_WGMMA(T, "=f", d, "%32, %33, 0, 1, 1, 1, 1;", "l"(left), "l"(right))
    } else {
      STEPGRAPH_WGMMA(T, "+f", d, "%32, %33, 1, 1, 1, 1, 1;", "l"(left), "l"(right))
    }
  }
}

#undef STEPGRAPH_8
#undef STEPGRAPH_WGMMA_AS
#undef STEPGRAPH_WGMMA
#undef STEPGRAPH_STEP

}  // namespace stepgraph::hopper
