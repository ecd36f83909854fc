#pragma once

#include <cstdint>

#include "base/tensor.h"

// What the ops know of a step's sequences. The records are shared by host and device code, and travel in
// I32 tensors with one record a row.
namespace shunter {

/// Tokens in a KV page. One head's part of a page is then 16 KiB at 128 BF16 channels.
inline constexpr int kPageTokens = 64;

/// The width of an I32 tensor whose rows are `Record`s.
template <typename Record>
inline constexpr int64_t kWords = sizeof(Record) / sizeof(int32_t);

/// One sequence's share of a step. Padding has `token_count` 1 and `length` 0.
struct Span {
  int32_t slot;         // Its row of the token history.
  int32_t first_token;  // Its first row of the step's activations. Spans are in order and leave no gaps.
  int32_t token_count;
  int32_t length;      // Tokens in its KV cache once this step's are written. This step's are the last.
  int32_t first_page;  // Where its pages start in `Batch::pages`.
};

/// The fields that are not tensors choose kernels and grids, so a captured step keeps them.
struct Batch {
  Tensor spans;          // [sequences] of Span
  Tensor pages;          // I32 [any]: each sequence's page numbers, one sequence after another
  int decode_count = 0;  // This many spans come first and have one token each. Later ones may have any count.
  int token_count = 0;   // Over all spans.
};

/// One layer's cache. Each tensor is dense, [pages, kv_heads, kPageTokens, head_dim], in the activation type.
struct KvCache {
  Tensor keys;
  Tensor values;
};

}  // namespace shunter
