#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/kv_cache/page_pool.h"
#include "engine/kv_transfer/prefill_request.h"
#include "ops/sampling.h"
#include "shunter/engine.h"

namespace shunter {

/// As in `Engine::guide`.
struct Guidance {
  RequestId request;
  TokenMasks masks;
};

/// A request, from its arrival until no step refers to it.
struct Sequence {
  RequestId id = 0;
  std::vector<int32_t> tokens;  // The prompt, and the output that has reached the host.
  std::string cache_salt;
  int max_length = 0;
  SamplingRow sampling;
  std::vector<LogitBias> biases;
  std::vector<int32_t> stop_tokens;
  std::optional<int> cached_prompt_tokens;  // Set when it first runs.
  // The prompt positions whose logits are wanted, and that no step has taken yet.
  int logits_begin = 0;
  int logits_end = 0;
  bool scores_prompt = false;  // Log-probabilities take the place of those logits.
  bool guided = false;
  TokenMasks masks;                   // For the next step that samples, until it lands.
  std::optional<Deadline> masks_due;  // While it has none.

  // The rest means something only while it runs. Its counts leave out the drafts of steps in flight.
  int slot = 0;
  PageTable table;
  int scheduled = 0;         // Tokens whose keys and values are cached, or will be by the steps in flight.
  int steps_in_flight = 0;   // That include it.
  int tokens_in_flight = 0;  // That those steps sample. Only the device will know them until they land.
  int reached_pages = 0;     // Of its table, by the steps so far.
  bool has_sampled = false;  // By those steps. The device then has its drafts.
  bool on_device = false;    // A step has uploaded its tokens.
  std::vector<std::pair<int32_t, float>> drafts;  // From the last step to land, with their log-probabilities.
  bool ended = false;    // Finished or cancelled. Tokens that land later are dropped.
  bool suspect = false;  // It may have read a failed request's cache, so it will be computed again.

  TransferId transfer_id =
      0;  // Of a hand-off that is not settled. Until it is, the slot and the pages stay taken.
  std::optional<Deadline> awaited;         // On a decoder, while its cache is yet to come.
  std::optional<Reservation> reservation;  // On a prefiller, which leaves the last token to the decoder.
  int64_t awaited_step = 0;                // On a prefiller, it is not admitted until this step has landed.

  [[nodiscard]] SaltedTokens salted() const { return {tokens, cache_salt}; }
  [[nodiscard]] int known_length() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] int length() const { return known_length() + tokens_in_flight; }
  [[nodiscard]] bool wants_logits() const { return logits_begin < logits_end; }
  [[nodiscard]] bool may_sample() const {
    return !reservation && (!guided || (tokens_in_flight == 0 && !masks.empty()));
  }
  /// The tokens that can go through the model now. If it may sample, the last of them does.
  [[nodiscard]] int backlog() const {
    if (ended || suspect || awaited || length() >= max_length) return 0;
    return length() - scheduled - (may_sample() ? 0 : 1);
  }
};

}  // namespace shunter
