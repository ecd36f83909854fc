#pragma once

#include "ops/cuda/attention/attention.cuh"

// The split-KV schedule of decode attention. The pages of all sequences' tasks are numbered in order, and the
// device splits that range evenly among the blocks, so a CUDA graph stays balanced at any mix of lengths.
// Whole warps call these functions.
namespace shunter::cuda {

/// One task of one sequence, and the numbers of its pages.
struct PageRange {
  Span span;  // Its `first_token` is a row of the activations.
  int task;
  int begin;
  int end;
};

/// Padding counts as one page, so that some block writes its zeros.
__device__ inline int pages_of(int length) { return max(1, ceil_div(length, kPageTokens)); }

/// The pages of all tasks of the first `span_count` spans.
__device__ inline int total_pages(const Attention& a, int span_count) {
  int pages = 0;
  for (int i = threadIdx.x % kWarp; i < span_count; i += kWarp) pages += pages_of(a.spans[i].length);
  return __reduce_add_sync(kAllLanes, pages) * a.span_tasks;
}

__device__ inline PageRange range_of(const Attention& a, Span span, int span_begin, int task) {
  span.first_token -= a.skipped_tokens;
  const int pages = pages_of(span.length);
  return {span, task, span_begin + task * pages, span_begin + (task + 1) * pages};
}

/// The range that has page number `place`, which must be below `total_pages`.
__device__ inline PageRange range_at(const Attention& a, int place) {
  for (int first = 0, before = 0;; first += kWarp) {
    const int index = first + threadIdx.x % kWarp;
    const int size = index < a.span_count ? pages_of(a.spans[index].length) * a.span_tasks : 0;
    const int end = before + running_sum(size);
    const unsigned beyond = __ballot_sync(kAllLanes, end > place);
    if (beyond != 0) {
      const Span span = a.spans[first + __ffs(beyond) - 1];
      const int span_begin = __shfl_sync(kAllLanes, end - size, __ffs(beyond) - 1);
      return range_of(a, span, span_begin, (place - span_begin) / pages_of(span.length));
    }
    before = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
}

/// The cache row at which a KV head's part of a sequence's page starts, or 0 past the sequence's end.
__device__ inline int64_t cache_row(const Attention& a, const Span& span, int kv_head, int page) {
  if (page * kPageTokens >= span.length) return 0;
  return (int64_t{a.pages[span.first_page + page]} * a.kv_heads + kv_head) * kPageTokens;
}

}  // namespace shunter::cuda
