#pragma once

#include "ops/batch.h"

// The gated delta rule, in the notation of ops.h. There are Hv value heads of Dv channels, and Hk query and
// key heads of Dk, each serving Hv / Hk consecutive value heads. C is 2 * Hk * Dk + Hv * Dv.
namespace shunter {

inline constexpr int kFilterTaps = 4;

/// What one layer remembers. It has a row for each slot, and then one for each snapshot.
///
/// A draft never enters `matrices`. What it would add waits in `pending`, and the sequence's next step adds
/// as many as `Span::accepted` says. `inputs` is a ring, from which rejected drafts drop out by being
/// overwritten.
struct GdnState {
  Tensor matrices;  // F32 [rows, Hv, Dv, Dk]
  Tensor inputs;    // ACT [rows, ring, C]: before the convolution. Position p is at p % ring.
  Tensor pending;   // F32 [rows, Hv, drafts, pending_floats]. It may be empty.

  /// So that what a decoding span writes is apart from what it reads.
  static constexpr int64_t ring(int64_t decode_width) { return kFilterTaps - 1 + decode_width; }
  /// A key, a correction and a decay, padded to 16 bytes.
  static constexpr int64_t pending_floats(int64_t key_dim, int64_t value_dim) {
    return key_dim + value_dim + 4;
  }
};

/// For each token and value head, with S of [Dv, Dk] starting as zero at position 0, whatever the row holds:
///   q, k, v = silu(the causal convolution of queries, keys and values), each channel with its own filter
///   q, k    = q / sqrt(sum(q^2) + 1e-6) / sqrt(Dk), k / sqrt(sum(k^2) + 1e-6)
///   S      *= exp(-exp(a_log) * softplus(steps + dt_bias))
///   S      += sigmoid(strengths) * (v - S k) k^T
///   out     = norm * S q / sqrt(mean((S q)^2) + epsilon) * silu(gates)
/// Padding gives 0 and changes no state. Only a decoding span can follow one that had drafts.
struct GatedDeltaRule {
  Batch batch;
  Tensor queries;    // ACT [T, Hk * Dk], strided
  Tensor keys;       // ACT [T, Hk * Dk], strided
  Tensor values;     // ACT [T, Hv * Dv], strided
  Tensor gates;      // ACT [T, Hv * Dv], strided
  Tensor strengths;  // F32 [T, Hv], strided
  Tensor steps;      // F32 [T, Hv], strided
  Tensor filters;    // F32 [C, kFilterTaps]: of queries, keys and values. The last tap is the token's own.
  Tensor a_log;      // F32 [Hv]
  Tensor dt_bias;    // F32 [Hv]
  Tensor norm;       // F32 [Dv]
  float epsilon = 0;
  GdnState state;
  Tensor workspace;  // F32 [T, workspace_floats]
  Tensor out;        // ACT [T, Hv * Dv]

  /// For each token: its convolved channels in BF16, and for each head two rows of a chunk's matrices in BF16
  /// and a decay.
  static constexpr int64_t workspace_floats(int64_t channels, int64_t value_heads) {
    return round_up(channels / 2 + value_heads * (kPageTokens + 1), 4);
  }
};

}  // namespace shunter
