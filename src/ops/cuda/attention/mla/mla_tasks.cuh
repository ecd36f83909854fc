#pragma once

#include "ops/cuda/attention/split_kv.cuh"

// How attention over latents deals its work to the blocks. A task is 64 rows of (token, head) of one span.
// The portable prefill kernel deals out each KV head's rows in the same way.
namespace shunter::cuda::latent {

inline constexpr int kTaskRows = 64;

/// What a block leaves of a sequence that was cut between blocks: sums not yet divided by their total.
struct Partial {
  float sums[kTaskRows][kMlaLatentDim];
  float2 peak_and_total[kTaskRows];
};

struct Task {
  Span span;
  int first_row;  // Among the span's.
  int first_page;
  int end_page;
  Partial* partial;  // Null if the task has all the pages that its rows see.
};

/// MLA reads its pages as GQA with one KV head does. The rope keys take the place of the values.
inline Gqa as_gqa(const Mla& op) {
  return {op.batch, op.queries, {op.cache.latents, op.cache.rope_keys}, op.scale, op.out};
}

/// A block's share of the line of pages. Whole warps walk.
class DecodeWalk {
 public:
  __device__ DecodeWalk(const Attention& a, Partial* partials) : partials_(partials) {
    const int length = line_length(a, a.span_count);
    const int share = ceil_div(length, static_cast<int>(gridDim.x));
    place_ = blockIdx.x * share;
    end_ = min(place_ + share, length);
  }

  __device__ bool next(const Attention& a, Task& task) {
    if (place_ >= end_) return false;
    const Stretch stretch = stretch_at(a, place_);
    const int stop = min(end_, stretch.end);
    const bool starts = place_ == stretch.begin;
    task = {stretch.span, stretch.task * kTaskRows, place_ - stretch.begin, stop - stretch.begin,
            starts && stop == stretch.end ? nullptr : partials_ + 2 * blockIdx.x + starts};
    place_ = stop;
    return true;
  }

 private:
  Partial* partials_;
  int place_;
  int end_;
};

/// A span's tasks longest first. Neighbouring blocks read the same pages, so memory delivers them once.
class PrefillWalk {
 public:
  __device__ PrefillWalk(const Attention& /*a*/, Partial* /*partials*/) {}

  __device__ bool next(const Attention& a, Task& task) {
    for (const int heads = a.heads / a.kv_heads; span_ < a.span_count; ++span_) {
      const Span span = a.spans[span_];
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

}  // namespace shunter::cuda::latent
