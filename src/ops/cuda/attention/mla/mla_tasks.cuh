#pragma once

#include "ops/cuda/attention/split_kv.cuh"

// MLA's tile schedulers. A task is 64 rows of (token, head) of one span. The portable GQA prefill kernel
// schedules each KV head's rows in the same way.
namespace shunter::cuda::mla_tasks {

inline constexpr int kTaskRows = 64;

/// A block's split-KV partial: sums not yet divided by their total.
struct Partial {
  float sums[kTaskRows][kMlaLatentDim];
  float2 peak_and_total[kTaskRows];
};

struct Task {
  Span span;
  int first_row;  // It counts from the span's first row.
  int first_page;
  int end_page;
  Partial* partial;  // Null if the task has all the pages that its rows see.
};

/// MLA reads its pages as GQA with one KV head does. The rope keys take the place of the values.
inline Gqa as_gqa(const Mla& op) {
  return {op.batch, op.queries, {op.cache.latents, op.cache.rope_keys}, op.scale, op.out};
}

/// Gives a block its split-KV share of the pages. Whole warps call it.
class DecodeScheduler {
 public:
  __device__ DecodeScheduler(const Attention& a, Partial* partials) : partials_(partials) {
    const int length = total_pages(a, a.span_count);
    const int share = ceil_div(length, static_cast<int>(gridDim.x));
    place_ = blockIdx.x * share;
    end_ = min(place_ + share, length);
  }

  __device__ bool next(const Attention& a, Task& task) {
    if (place_ >= end_) return false;
    const PageRange range = range_at(a, place_);
    const int stop = min(end_, range.end);
    const bool starts = place_ == range.begin;
    task = {range.span, range.task * kTaskRows, place_ - range.begin, stop - range.begin,
            starts && stop == range.end ? nullptr : partials_ + 2 * blockIdx.x + starts};
    place_ = stop;
    return true;
  }

 private:
  Partial* partials_;
  int place_;
  int end_;
};

/// Gives a span's tasks longest first. Neighbouring blocks read the same pages, so HBM delivers them once.
class PrefillScheduler {
 public:
  __device__ PrefillScheduler(const Attention& /*a*/, Partial* /*partials*/) {}

  __device__ bool next(const Attention& a, Task& task) {
    for (const int heads = a.heads / a.kv_heads; span_ < a.span_count; ++span_) {
      Span span = a.spans[span_];
      span.first_token -= a.skipped_tokens;
      const int tasks = ceil_div(span.token_count * heads, kTaskRows);
      if (index_ < tasks) {
        const int first_row = (tasks - 1 - index_) * kTaskRows;
        const int tokens = min(ceil_div(first_row + kTaskRows, heads), span.token_count);
        task = {span, first_row, 0, pages_of(span.length - span.token_count + tokens), nullptr};
        index_ += gridDim.x;
        return true;
      }
      index_ -= tasks;
    }
    return false;
  }

 private:
  int span_ = 0;
  int index_ = blockIdx.x;
};

}  // namespace shunter::cuda::mla_tasks
