#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "base/deadline.h"
#include "engine/kv_cache/kv_cache_manager.h"
#include "engine/kv_transfer/prefill_request.h"
#include "engine/scheduler/draft_policy.h"
#include "engine/scheduler/sequence_state.h"
#include "engine/scheduler/slot_masks.h"
#include "ops/sampling.h"
#include "shunter/engine.h"

namespace shunter {

/// The arguments of `Engine::guide`.
struct Guidance {
  RequestId request;
  SharedMasks masks;
};

/// A request inside the engine, from its arrival until no step or transfer refers to it.
class Sequence {
 public:
  explicit Sequence(HashedTokens prompt) : text(std::move(prompt)) {}

  [[nodiscard]] SequenceState state() const { return state_; }
  [[nodiscard]] int known_length() const { return text.size(); }
  /// The length once the steps in flight have ended, if they accept no draft.
  [[nodiscard]] int length() const { return known_length() + tokens_in_flight; }
  /// The tokens that need room in this engine's cache. A prefiller leaves the last one to the decoder.
  [[nodiscard]] int cache_length() const { return length() - (sends_kv ? 1 : 0); }
  [[nodiscard]] bool wants_logits() const { return logits_begin < logits_end; }
  [[nodiscard]] bool may_sample() const {
    return !sends_kv && (!guided || has_masks() || (has_sampled && tokens_behind_masks == 0));
  }
  /// Whether `masks` are those of the next step that would sample.
  [[nodiscard]] bool has_masks() const { return tokens_in_flight == 0 && masks; }
  /// An estimate of the tokens that a queued sequence must prefill.
  [[nodiscard]] int uncached_length() const { return known_length() - cached_on_arrival; }
  /// The number of tokens that can go through the model now. If it may sample, the last of them does.
  [[nodiscard]] int backlog() const {
    if (state_ != SequenceState::kRunning || paused || restoring || length() >= max_length) return 0;
    return length() - scheduled - (may_sample() ? 0 : 1);
  }

  /// The engine loop reads thousands of sequences in each step, and none is in the CPU's cache. So it asks
  /// for each `kPrefetchRows` ahead.
  [[gnu::always_inline]] void prefetch_for_planning() const { prefetch_up_to(sizeof(int)); }
  [[gnu::always_inline]] void prefetch_for_output() const { prefetch_up_to(HashedTokens::kAppendBytes); }

 private:
  friend class SequenceTable;

  [[gnu::always_inline]] void prefetch_up_to(size_t text_bytes) const {
    constexpr int kCacheLine = 64;
    const char* last = reinterpret_cast<const char*>(&text) + text_bytes - 1;
    for (const auto* line = reinterpret_cast<const char*>(this); line < last; line += kCacheLine)
      __builtin_prefetch(line);
    __builtin_prefetch(last);
  }

  SequenceState state_ = SequenceState::kWaiting;

 public:
  // Every step reads the fields from here to the start of `text`.
  bool paused = false;     // Only the SequenceTable changes it.
  bool restoring = false;  // It joins no step until its copies of the host tier have ended.
  bool guided = false;
  bool sends_kv = false;  // It is a prefiller's, and has a `reservation`.
  int max_length = 0;
  RequestId id = 0;
  int dp_rank = 0;
  float queued_seconds = 0;
  std::optional<int> cached_prompt_tokens;  // It is set when the sequence is first admitted.
  // These bound the prompt positions whose logits are wanted, and that no step has taken yet.
  int logits_begin = 0;
  int logits_end = 0;
  bool scores_prompt = false;  // Log-probabilities take the place of those logits.
  bool wants_top_logprobs = false;
  uint64_t stop_filter = 0;  // It has bit t % 64 for each stop token t, so that the list is seldom read.
  SharedMasks masks;  // They follow the known tokens. It is null from the request for them until they come.
  SharedMasks spent_masks;  // See `LateMasks::spent`.
  int64_t masks_asked_step = 0;
  int tokens_behind_masks = 0;  // For this many more tokens, it joins a step only once it has masks.
  int miss_penalty = 0;         // What `tokens_behind_masks` became when masks were last late.

  // These mean something only while it holds cache. The counts leave out the drafts of steps in flight.
  bool has_sampled = false;   // Its latest step samples, so it can go on decoding.
  bool on_device = false;     // A step has uploaded its tokens.
  int scheduled = 0;          // The tokens that are cached, or will be once the steps in flight end.
  int steps_in_flight = 0;    // The steps in flight that include it.
  int tokens_in_flight = 0;   // The tokens that those steps sample, which only the device knows so far.
  int void_steps = 0;         // The steps in flight that go on from a token which was drawn without its mask.
  int sent_pages = 0;         // How many of its pages the workers have been told of.
  int64_t sampling_step = 0;  // The latest step that samples under masks.
  std::vector<std::pair<int32_t, float>> drafts;  // The latest drafts, if any, with log-probabilities.
  DraftRecord draft_record;
  KvAllocation kv;

  HashedTokens text;  // The prompt, and the output that has reached the host.

  SamplingRow sampling;
  std::vector<LogitBias> biases;
  std::vector<int32_t> stop_tokens;
  int priority = 0;
  int max_local_prefill_tokens = 0;
  int64_t arrival = 0;        // Its place among its DP rank's arrivals.
  int64_t arrival_step = 0;   // It counts the steps of all DP ranks together.
  int cached_on_arrival = 0;  // An estimate of what its DP rank had of the prompt.
  std::chrono::steady_clock::time_point submitted = std::chrono::steady_clock::now();
  // The prompt counts towards `max_waiting_tokens` until all sequences that share it have dropped this.
  std::shared_ptr<void> waiting_tokens;
  Deadline pause_grace{Seconds(0)};  // While it is paused, no queued sequence takes its room before this.
  Shortfall shortfall;               // It is set while the sequence is known to wait for pages.
  std::shared_ptr<SavedTail> saved_tail;  // It has one from a preemption until it runs again.

  TransferId transfer_id = 0;              // While this is not 0, a KV transfer may touch its cache.
  Deadline remote_kv_due{Seconds(0)};      // It applies in kWaitingForRemoteKv.
  std::optional<Reservation> reservation;  // A prefiller sends the cache to this memory of a decoder.
  int64_t admit_after_step = 0;            // A prefiller keeps it queued until this step has ended.

 private:
  std::pmr::list<Sequence>::iterator node_;
  size_t admitted_index_ = 0;
};

/// How many rows ahead a pass over sequences prefetches.
inline constexpr size_t kPrefetchRows = 6;

}  // namespace shunter
