#pragma once

#include <array>

#include "ops/matrix.h"

// Attention to rows that are chosen on the device, in the notation of ops.h. All H heads of a token read the
// same rows, and a row's C channels are both its key and its value.
namespace shunter {

/// A list of row numbers for each token. Item j of token t is rows[starts[t] + j * step], or without `starts`
/// rows[t, j]. Nothing past a list's count is read. The order of a list affects only rounding.
struct RowLists {
  Tensor rows;    // I32 [T, most], strided; or with `starts`, I32 [any]
  Tensor counts;  // I32 [T]; 0 for padding
  Tensor starts;  // I32 [T], optional. It lets tokens share a list.
  int step = 1;

  explicit operator bool() const { return static_cast<bool>(counts); }
};

/// Rows that no list names may hold anything, NaN included. Leading axes count as one.
struct RowTable {
  Tensor values;     // ACT, or FP8 with no scale: [..., C]. FP8's NaN may be read as a number.
  Tensor rope_keys;  // ACT [..., R], with `rope_queries`: further channels of each key.
  RowLists chosen;
};

/// Each token takes one softmax over its rows of both tables. A token with no rows gets 0.
struct SparseAttention {
  Tensor queries;       // ACT [T, H * C], strided
  Tensor rope_queries;  // ACT [T, H * R], optional. There is then one table, and no norm or rotation.
  std::array<RowTable, 2> tables;  // The second is optional. Their values have one type.
  float scale = 1;
  Tensor sinks;  // F32 [H], optional: one more logit for each head, which is not scaled and has no value.
  // First applies an RMS norm with no weight to each head's query.
  bool normalizes_queries = false;
  float epsilon = 0;
  // From RotaryTable, optional. Interleaved RoPE then turns the last channels of each query, and its inverse
  // those of each result.
  Tensor rotary;
  Matrix out;  // ACT or FP8 [T, H * C]. For FP8, C is a multiple of kScaleBlock.
};

}  // namespace shunter
