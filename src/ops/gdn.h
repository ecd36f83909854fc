#pragma once

#include "ops/batch.h"

// The op of Gated DeltaNet, in the notation of ops.h. There are Hv value heads of Dv channels, and Hk query
// and key heads of Dk, each serving Hv / Hk consecutive value heads. C is 2 * Hk * Dk + Hv * Dv.
namespace shunter {

inline constexpr int kConvWidth = 4;

/// One layer's state. It has a row for each slot, and then one for each snapshot.
///
/// A head's matrix in `recurrent` is S after `folded` tokens, and `pending` has the updates of the next ones.
/// So decode can read the matrix in every step, and write it only in some. Prefill leaves no update pending.
///
/// A draft token never enters `recurrent`, and a span applies only the updates of the positions before its
/// start. Rejected drafts leave `conv` by being overwritten. So after a decode span, a row or any copy of it
/// can go on from each of the span's tokens.
struct GdnState {
  Tensor recurrent;  // F32 [rows, Hv, Dv, Dk]
  Tensor conv;       // ACT [rows, ring, C]: a ring of the convolution's inputs, with position p at p % ring
  Tensor pending;    // I32 [rows, Hv, pending_words]: `folded`, padded to 16 bytes, and then the updates

  static constexpr int kMaxPending = kMaxDrafts + 1;
  static constexpr int kHeaderWords = 4;

  /// The ring is long enough that a decode span never overwrites an entry that it reads.
  static constexpr int64_t ring(int64_t decode_width) { return kConvWidth - 1 + decode_width; }
  /// An update is a key, a delta and a decay in F32, padded to 16 bytes: S = decay * S + delta * key^T
  static constexpr int64_t update_floats(int64_t key_dim, int64_t value_dim) {
    return key_dim + value_dim + 4;
  }
  static constexpr int64_t pending_words(int64_t key_dim, int64_t value_dim) {
    return kHeaderWords + kMaxPending * update_floats(key_dim, value_dim);
  }
};

/// For each token and value head, with S of [Dv, Dk] starting as zero at position 0, whatever the row holds:
///   q, k, v = silu(the depthwise causal convolution of queries, keys and values)
///   q, k    = q / sqrt(sum(q^2) + 1e-6) / sqrt(Dk), k / sqrt(sum(k^2) + 1e-6)
///   S      *= exp(-exp(a_log) * softplus(a + dt_bias))
///   S      += sigmoid(b) * (v - S k) k^T
///   out     = norm * S q / sqrt(mean((S q)^2) + epsilon) * silu(gates)
/// A padding span gives 0 and changes no state. No other op of the step may write the state, since this one
/// can start to read it before they end.
struct GatedDeltaRule {
  Batch batch;
  Tensor queries;      // ACT [T, Hk * Dk], strided
  Tensor keys;         // ACT [T, Hk * Dk], strided
  Tensor values;       // ACT [T, Hv * Dv], strided
  Tensor gates;        // ACT [T, Hv * Dv], strided: the checkpoint's z
  Tensor b;            // F32 [T, Hv], strided
  Tensor a;            // F32 [T, Hv], strided
  Tensor conv_weight;  // F32 [C, kConvWidth], for queries, keys and values. The last tap is the token's own.
  Tensor a_log;        // F32 [Hv]
  Tensor dt_bias;      // F32 [Hv]
  Tensor norm;         // F32 [Dv]
  float epsilon = 0;
  GdnState state;
  Tensor workspace;   // F32 [T, workspace_floats]
  Tensor out;         // ACT [T, Hv * Dv], or FP8 if it has scales
  Tensor out_scales;  // Optional: F32 [T, Hv], as in `Matrix`. Dv must then be kScaleBlock.

  /// A token needs its convolved channels in BF16, and for each head two BF16 rows of its chunk's matrices,
  /// two decays and a counter.
  static constexpr int64_t workspace_floats(int64_t channels, int64_t value_heads) {
    return channels / 2 + value_heads * (kPageTokens + 3);
  }
};

}  // namespace shunter
