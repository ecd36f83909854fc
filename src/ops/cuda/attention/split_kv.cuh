#pragma once

#include "ops/cuda/attention/attention.cuh"

// The split-KV schedule of decode attention. The pages of all sequences' tasks are numbered in order, and the
// device splits that range evenly among the blocks, so a CUDA graph stays balanced at any mix of lengths.
// Whole warps call these functions.
namespace shunter::cuda {

/// One task of one sequence, and the numbers of its pages.
struct PageRange {
  Span span;  // Its `first_token` is a row of the activations.
  int span_index;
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

__device__ inline PageRange range_of(const Attention& a, int span_index, int span_begin, int task) {
  Span span = a.spans[span_index];
  span.first_token -= a.skipped_tokens;
  const int pages = pages_of(span.length);
  return {span, span_index, task, span_begin + task * pages, span_begin + (task + 1) * pages};
}

/// Finds pages by their numbers. Each lane sums a run of spans, so that all loads are in flight at once.
class PageNumbering {
 public:
  __device__ explicit PageNumbering(const Attention& a) : run_(ceil_div(a.span_count, kWarp)) {
    const int first = threadIdx.x % kWarp * run_;
#pragma unroll 8
    for (int i = 0; i < ceil_div(run_, 8) * 8; ++i)
      size_ += i < run_ && first + i < a.span_count ? pages_of(a.spans[first + i].length) * a.span_tasks : 0;
    end_ = running_sum(size_);
  }

  [[nodiscard]] __device__ int total() const { return __shfl_sync(kAllLanes, end_, kWarp - 1); }

  /// The range that has page number `place`, which must be below the total.
  [[nodiscard]] __device__ PageRange range_at(const Attention& a, int place) const {
    const int lane = __ffs(__ballot_sync(kAllLanes, end_ > place)) - 1;
    int before = __shfl_sync(kAllLanes, end_ - size_, lane);
    int span = lane * run_;
    for (bool is_found = run_ == 1; !is_found;) {
      const int index = span + threadIdx.x % kWarp;
      const int size = index < a.span_count ? pages_of(a.spans[index].length) * a.span_tasks : 0;
      const int end = before + running_sum(size);
      const int passed = __popc(__ballot_sync(kAllLanes, end <= place));
      if (passed > 0) before = __shfl_sync(kAllLanes, end, passed - 1);
      span += passed;
      is_found = passed < kWarp;
    }
    return range_of(a, span, before, (place - before) / pages_of(a.spans[span].length));
  }

 private:
  int run_;       // The spans of each lane.
  int size_ = 0;  // The pages of this lane's spans,
  int end_;       // and of those before them too.
};

/// `range` must not be the last.
__device__ inline PageRange range_after(const Attention& a, const PageRange& range) {
  if (range.task + 1 == a.span_tasks) return range_of(a, range.span_index + 1, range.end, 0);
  return {range.span, range.span_index, range.task + 1, range.end, 2 * range.end - range.begin};
}

/// The cache row at which a KV head's part of a sequence's page starts, or 0 past the sequence's end.
__device__ inline int64_t cache_row(const Attention& a, const Span& span, int kv_head, int page) {
  if (page * kPageTokens >= span.length) return 0;
  return (int64_t{a.pages[span.first_page + page]} * a.kv_heads + kv_head) * kPageTokens;
}

}  // namespace shunter::cuda
