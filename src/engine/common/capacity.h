#pragma once

namespace shunter {

/// One step runs while the host prepares and queues the next.
inline constexpr int kStepsInFlight = 2;

inline constexpr int kMaxLogitBiases = 1024;
inline constexpr int kMaxStopTokens = 1024;
inline constexpr int kMaxAllowedTokens = 1024;
inline constexpr int kMaxBadWordTokens = 2048;
inline constexpr int kThinkingBudgetBans = 6;
/// Allowed tokens take a ban for each gap between them, and every other token a record of its own.
inline constexpr int kMaxBiasesAndBans =
    kMaxLogitBiases + kMaxAllowedTokens + 1 + kMaxBadWordTokens + kMaxStopTokens + kThinkingBudgetBans;

/// What a step of decoding costs one rank, in the bytes that its device could read in the same time.
struct StepCost {
  double fixed = 1;         // The weights that every token uses, and the latency of the kernels.
  double experts = 0;       // All of this rank's routed experts.
  double expert_share = 0;  // The share of all experts that one token picks.
  double per_token = 0;     // Arithmetic and exchanges, for each of its DP rank's tokens.
  double per_sequence = 0;  // Recurrent state.
  double per_page = 0;      // The cache that drafts read for free, beside their sequence's verified token.
  double per_draft = 0;     // One more pass of an MTP layer and the output head.
};

/// The sizes that one DP rank's scheduler keeps to, and that its workers' buffers are made for.
struct Capacity {
  int sequence_length = 0;  // It counts prompt and output. The pages always hold one such sequence.
  int sequences = 0;        // This many run at once, and all of them can decode within `step_tokens`.
  int step_tokens = 0;
  int pages = 0;
  int drafts = 0;
  int prompt_logits = 0;   // The rows of prompt logits that one step can return.
  int mask_words = 0;      // The size of one token's mask, in 32-bit words.
  bool recurrent = false;  // Each slot has a row of recurrent state.
  int snapshots = 0;       // The further rows of recurrent state that stand for prefixes.
  // A step of decoding is two micro-batches once a DP rank has this many tokens. 0 means never.
  int micro_batch_threshold = 0;
  // A longer chunk of a prompt never replays from a CUDA graph. With 0, none is captured for mixed steps.
  int graph_chunk_tokens = 0;
  // Whether a short mixed step pays for a full one's all-to-all, so that chunks had better be long.
  bool has_fixed_exchange_cost = false;
  bool has_ngram_drafts = false;  // Drafts come from the sequence's own text, and not from an MTP layer.
  bool adapts_width = false;      // A step leaves its drafts out if `step_cost` says that they do not pay.
  StepCost step_cost;

  /// Whether a guided sequence may join a step before its masks have come. If they are late, its last token
  /// runs again, and recurrent state cannot be taken back for that.
  [[nodiscard]] bool runs_ahead_of_masks() const { return !recurrent; }
  [[nodiscard]] bool has_mtp() const { return drafts > 0 && !has_ngram_drafts; }
  /// The tokens that a decoding sequence brings to a step with drafts.
  [[nodiscard]] int decode_width() const { return drafts + 1; }
  /// How far the device may write past the length that the host is sure of: the drafts of each step in
  /// flight, and those that the last of them makes.
  [[nodiscard]] int slack() const { return (kStepsInFlight + 1) * drafts; }
  /// A step returns this many samples for each chunk: the kept tokens, padded with -1, then the new drafts.
  [[nodiscard]] int samples_each() const { return decode_width() + drafts; }
};

}  // namespace shunter
