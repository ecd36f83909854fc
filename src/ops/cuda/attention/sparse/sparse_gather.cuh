#pragma once

#include "ops/cuda/attention/sparse/sparse_tasks.cuh"
#include "ops/cuda/ptx/pipeline.cuh"

namespace shunter::cuda::sparse {

__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `kPending` of the thread's committed groups of copies are unfinished.
template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// `kThreads` consecutive threads copy a tile's rows to shared memory with cp.async, since TMA would need a
/// copy for each 128 bytes. The tile is laid out as by `tma_load`: eight swizzled subtiles of 64 channels,
/// and a ninth for the rope channels. Eight lanes take a row, and rows past a list's end become zero.
template <int kRows, int kThreads>
class RowGather {
 public:
  static constexpr int kSubtileBytes = kRows * kTileRowBytes;

  /// Starts to read the row numbers of the tile that begins at item `first` of a list.
  __device__ void look_up(const List& from, int first) {
    const List list = from;
    const int item = first + thread() / 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = -1;
      if (item + pass * kPassRows < list.end)
        rows_[pass] = __ldca(list.items + (item + pass * kPassRows) * list.step);
    }
  }

  /// Starts to copy the rows that were looked up. FP8 rows must then go through `dequantize`.
  __device__ void copy_rows(const uint8_t* values, bool is_fp8, uint32_t tile) const {
    const uint32_t own = thread();
    if (is_fp8) return copy<4, 2>(tile + place(own), values + own % 8 * 16, rows_);
    copy<8>(tile + place(own), values + own % 8 * 16, rows_);
  }

  __device__ void copy_rope_keys(const Bf16* keys, uint32_t tile) const {
    const uint32_t own = thread();
    copy<1>(tile + 8 * kSubtileBytes + place(own), keys + own % 8 * 8, rows_);
  }

  /// Starts to copy the queries of a token's heads from `first_head` on, one to a row.
  __device__ static void copy_queries(const Arguments& a, bool has_rope, int token, int first_head,
                                      uint32_t tile) {
    const uint32_t own = thread();
    int heads[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int head = first_head + own / 8 + pass * kPassRows;
      heads[pass] = head < a.heads ? head : -1;
    }
    copy<8>(tile + place(own), a.queries + token * a.query_stride + own % 8 * 8, heads);
    if (!has_rope) return;
    copy<1>(tile + 8 * kSubtileBytes + place(own),
            a.rope_queries + int64_t{token} * (a.heads * kRopeChannels) + own % 8 * 8, heads);
  }

  /// Expands the codes that this warp has copied. Each 128 lie in the first of the two subtiles that they
  /// become, so a lane's 16 become two chunks. Half of the lanes store the odd one first, which avoids bank
  /// conflicts.
  __device__ static void dequantize(uint8_t* tile) {
    const uint32_t own = thread();
    const uint32_t is_swapped = own / 4 % 2;
    const uint32_t to = is_swapped * kSubtileBytes + place(own / 8 * 8 + own % 4 * 2 + is_swapped);
    const uint8_t* const from = tile + place(own);
    uint8_t* const first = tile + to;
    uint8_t* const second = tile + (to ^ 16);
    const auto offset = [](int i) { return i / 4 * kPassRows * kTileRowBytes + i % 4 * 2 * kSubtileBytes; };
    uint4 next = load_16_bytes(from);
#pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) {
      const uint4 codes = is_swapped != 0 ? uint4{next.z, next.w, next.x, next.y} : next;
      __syncwarp();
      if (i + 1 < 4 * kPasses) next = load_16_bytes(from + offset(i + 1));
      store_16_bytes(first + offset(i), bf16_half_of(codes, 0));
      store_16_bytes(second + offset(i), bf16_half_of(codes, 1));
    }
  }

 private:
  static constexpr int kPassRows = kThreads / 8;
  static constexpr int kPasses = kRows / kPassRows;

  /// Each call reads it afresh, or the compiler would keep every address that depends on it in a register.
  __device__ static uint32_t thread() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index % kThreads;
  }
  __device__ static uint32_t place(uint32_t thread) { return (thread ^ thread / 8 % 8) * 16; }

  /// Copies this lane's 16 bytes of each 128, from rows of `kLines` times that. A negative row gives zeros.
  /// The addresses are formed here, because the compiler would spend several instructions on each.
  template <int kLines, int kSubtilesApart = 1>
  __device__ static void copy(uint32_t to, const void* from, const int (&rows)[kPasses]) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint8_t* row;
      asm("mad.wide.s32 %0, %1, %2, %3;"
          : "=l"(row)
          : "r"(rows[pass]), "n"(kLines * kTileRowBytes), "l"(from));
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        asm volatile(
            "{ .reg .pred p; setp.lt.s32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                to + pass * kPassRows * kTileRowBytes + i * kSubtilesApart * kSubtileBytes),
            "l"(row + i * kTileRowBytes), "r"(rows[pass])
            : "memory");
      }
    }
  }

  int rows_[kPasses];
};

}  // namespace shunter::cuda::sparse
