#pragma once

#include "ops/cuda/attention.cuh"

// How decode attention shares out its work. The pages of all sequences and KV heads form one line, which is
// cut evenly among the blocks on the device, so a captured launch stays balanced at any mix of lengths.
// Whole warps call these functions.
namespace shunter::cuda {

/// One KV head of one sequence, and where its pages lie on the line.
struct Stretch {
  Span span;
  int kv_head;
  int begin;
  int end;
};

/// Padding counts as one page, so that some block writes its zeros.
__device__ inline int pages_of(int length) { return max(1, ceil_div(length, kPageTokens)); }

/// Of the first `span_count` spans.
__device__ inline int line_length(const Attention& a, int span_count) {
  int pages = 0;
  for (int i = threadIdx.x % kWarp; i < span_count; i += kWarp) pages += pages_of(a.spans[i].length);
  return __reduce_add_sync(kAllLanes, pages) * a.kv_heads;
}

__device__ inline Stretch stretch_of(const Span& span, int span_begin, int kv_head) {
  const int pages = pages_of(span.length);
  return {span, kv_head, span_begin + kv_head * pages, span_begin + (kv_head + 1) * pages};
}

/// `place` must lie on the line.
__device__ inline Stretch stretch_at(const Attention& a, int place) {
  for (int first = 0, before = 0;; first += kWarp) {
    const int index = first + threadIdx.x % kWarp;
    const int size = index < a.span_count ? pages_of(a.spans[index].length) * a.kv_heads : 0;
    const int end = before + running_sum(size);
    const unsigned beyond = __ballot_sync(kAllLanes, end > place);
    if (beyond != 0) {
      const Span span = a.spans[first + __ffs(beyond) - 1];
      const int span_begin = __shfl_sync(kAllLanes, end - size, __ffs(beyond) - 1);
      return stretch_of(span, span_begin, (place - span_begin) / pages_of(span.length));
    }
    before = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
}

/// Where a page of a stretch starts in the cache, in rows. Past the sequence's end, at 0.
__device__ inline int64_t cache_row(const Attention& a, const Stretch& stretch, int page) {
  if (page * kPageTokens >= stretch.span.length) return 0;
  return (int64_t{a.pages[stretch.span.first_page + page]} * a.kv_heads + stretch.kv_head) * kPageTokens;
}

}  // namespace shunter::cuda
