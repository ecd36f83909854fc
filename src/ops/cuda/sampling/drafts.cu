// The kernels that follow the check of a step's drafts.

#include <algorithm>

#include "device/cuda/numbers.cuh"
#include "ops/cuda/launch/launch.cuh"
#include "ops/cuda/sampling/drafts.h"

namespace shunter::cuda {
namespace {

constexpr int kSearchThreads = 1024;
constexpr int kSearchReads = 16;  // Each thread has this many tokens on their way at once.

// One block a span. It reads the whole text, which is tiny beside the KV cache that a step reads.
__global__ void __launch_bounds__(kSearchThreads) ngram_drafts_kernel(NgramSearch search) {
  __shared__ unsigned long long best_of_block;
  if (threadIdx.x == 0) best_of_block = 0;
  __syncthreads();
  pdl_wait();
  const int32_t* const text = search.text(blockIdx.x);
  const int length = search.length(blockIdx.x);
  const int32_t last = length > 0 ? text[length - 1] : 0;
  unsigned long long best = 0;
  for (int first = threadIdx.x; first < length - 1; first += kSearchReads * kSearchThreads) {
    unsigned candidates = 0;
#pragma unroll
    for (int i = 0; i < kSearchReads; ++i) {
      const int position = first + i * kSearchThreads;
      const bool is_equal = text[min(position, length - 1)] == last;
      candidates |= (is_equal && position < length - 1 ? 1U : 0U) << i;
    }
    for (; candidates != 0; candidates &= candidates - 1) {
      const int position = first + (__ffs(candidates) - 1) * kSearchThreads;
      best = max(best, static_cast<unsigned long long>(search.match_at(text, length, position)));
    }
  }
#pragma unroll
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2)
    best = max(best, __shfl_xor_sync(kAllLanes, best, lanes));
  if (threadIdx.x % kWarp == 0 && best != 0) atomicMax(&best_of_block, best);
  __syncthreads();
  if (threadIdx.x == 0) search.write_drafts(blockIdx.x, best_of_block);
}

constexpr int kCopyThreads = 256;
constexpr int kCopyVectors = 4;  // Each thread has this many loads on their way at once.
constexpr int kRowBlocks = 32;

struct StateCopies {
  StateCopy at[kWarp];
  int count;
};

// Blocks: x over the parts of a row, y over tensors.
__global__ void __launch_bounds__(kCopyThreads)
    save_states_kernel(const StateRows* tensors, const __grid_constant__ StateCopies copies,
                       const SpeculationState* speculation_states) {
  pdl_wait();
  const int lane = threadIdx.x % kWarp;
  const bool is_due = lane < copies.count &&
                      (speculation_states == nullptr ||
                       has_just_passed(speculation_states[copies.at[lane].slot], copies.at[lane].to.length));
  const StateRows rows = tensors[blockIdx.y];
  const int vectors = static_cast<int>(rows.row_bytes / sizeof(uint4));
  for (unsigned due = __ballot_sync(kAllLanes, is_due); due != 0; due &= due - 1) {
    const StateCopy copy = copies.at[__ffs(due) - 1];
    const auto* const from = reinterpret_cast<const uint4*>(rows.data + copy.slot * rows.row_bytes);
    auto* const to = reinterpret_cast<uint4*>(rows.data + copy.to.row * rows.row_bytes);
    constexpr int kBlockVectors = kCopyVectors * kCopyThreads;
    for (int first = blockIdx.x * kBlockVectors + threadIdx.x; first < vectors;
         first += kRowBlocks * kBlockVectors) {
      uint4 values[kCopyVectors];
#pragma unroll
      for (int i = 0; i < kCopyVectors; ++i)
        values[i] = __ldcs(from + min(first + i * kCopyThreads, vectors - 1));
#pragma unroll
      for (int i = 0; i < kCopyVectors; ++i) {
        if (first + i * kCopyThreads < vectors) __stcs(to + first + i * kCopyThreads, values[i]);
      }
    }
  }
}

}  // namespace

void ngram_drafts(const Queue& queue, const NgramDrafts& op) {
  launch(queue, ngram_drafts_kernel, {.blocks = dim3(extent(op.spans, 0)), .threads = kSearchThreads},
         NgramSearch(op));
}

void save_states(const Queue& queue, const SaveStates& op) {
  for (size_t first = 0; first < op.copies.size(); first += kWarp) {
    StateCopies copies{.count = static_cast<int>(std::min<size_t>(kWarp, op.copies.size() - first))};
    std::copy_n(&op.copies[first], copies.count, copies.at);
    launch(queue, save_states_kernel,
           {.blocks = dim3(kRowBlocks, extent(op.tensors, 0)), .threads = kCopyThreads},
           op.tensors.data<StateRows>(), copies, op.speculation_states.data<SpeculationState>());
  }
}

}  // namespace shunter::cuda
