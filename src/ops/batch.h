#pragma once

#include <cstdint>
#include <span>

#include "base/integers.h"
#include "base/tensor.h"

// What the ops know of a step's sequences. The records are shared by host and device code, and travel in
// I32 tensors with one record a row.
namespace shunter {

/// Tokens in a KV page. One head's part of a page is 16 KiB at 128 BF16 channels.
inline constexpr int kPageTokens = 64;

/// The width of an I32 tensor whose rows are `Record`s.
template <typename Record>
inline constexpr int64_t kWords = sizeof(Record) / sizeof(int32_t);

/// Upper bound on a sequence's draft tokens in one step.
inline constexpr int kMaxDrafts = 7;

/// Upper bound on the snapshots that one span writes.
inline constexpr int kMostSnapshots = 4;

/// A row of recurrent state that is to get a sequence's state after `length` tokens.
struct SnapshotTarget {
  int32_t row;
  int32_t length;  // A multiple of kPageTokens, above the span's start and at most its `length`.
};

/// Rows of recurrent state, after those of the slots, that the prefix cache keeps. Row 0 means none.
struct Snapshots {
  int32_t from_row;  // The span resumes from this row instead of its slot's.
  // Only a prefill span has any, in no order.
  SnapshotTarget to[kMostSnapshots];  // NOLINT(modernize-avoid-c-arrays): device code reads these.
};

/// One sequence's tokens in a step. Padding has `length` 0, and one token unless it is among decode spans.
struct Span {
  int32_t slot;         // Its row of the token history.
  int32_t first_token;  // Its first row of the step's activations. Spans are in order and leave no gaps.
  int32_t token_count;
  int32_t length;      // Tokens in its KV cache once this step's are written. This step's are the last.
  int32_t first_page;  // Where its pages start in `Batch::pages`.
  // This many of a decode span's last tokens only fill up the step's width. They are never accepted.
  int32_t unused_drafts;
  Snapshots snapshots;
};

/// The tokens that get a row of logits: all of a decode span's, and the last of any other.
struct ScoredRows {
  int decode_count = 0;
  int decode_width = 1;

  [[nodiscard]] SHUNTER_HOST_DEVICE int count_of(int span) const {
    return span < decode_count ? decode_width : 1;
  }
  /// A span's first row. Passing the number of spans gives the number of rows.
  [[nodiscard]] SHUNTER_HOST_DEVICE int first_of(int span) const {
    return span + (span < decode_count ? span : decode_count) * (decode_width - 1);
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int span_of(int row) const {
    return row < decode_count * decode_width ? row / decode_width : row - decode_count * (decode_width - 1);
  }
  /// The number of tokens that follow this row's token in its span.
  [[nodiscard]] SHUNTER_HOST_DEVICE int tokens_after(int row) const {
    return first_of(span_of(row) + 1) - 1 - row;
  }
};

/// The fields that are not tensors choose kernels and grids, so a CUDA graph fixes them.
struct Batch {
  Tensor spans;          // [sequences] of Span
  Tensor pages;          // I32 [any]: each sequence's page numbers, one sequence after another
  int decode_count = 0;  // Decode spans come first, with `decode_width` tokens each. The rest are prefill.
  // At least the sum over all spans. Tokens after the last span, which must then be a prefill span, are
  // padding whose activations may hold anything.
  int token_count = 0;
  int decode_width = 1;  // One verified token, and then its drafts. It can differ from step to step.
  // The tokens of a decode step's first micro-batch, if this is its second. `Span::first_token` counts them,
  // but the activations start after them.
  int skipped_tokens = 0;
  // The host's copy of `spans`, by which a layer may choose each prefill span's kernels. A CUDA graph has
  // none.
  std::span<const Span> host_spans;

  [[nodiscard]] int span_count() const { return static_cast<int>(spans.size(0)); }
  [[nodiscard]] ScoredRows scored() const { return {decode_count, decode_width}; }
  [[nodiscard]] int scored_count() const { return scored().first_of(span_count()); }
};

/// One layer's cache. Each tensor is dense, [pages, kv_heads, kPageTokens, head_dim], in the activation type
/// or in FP8.
struct KvCache {
  Tensor keys;
  Tensor values;
};

}  // namespace shunter
