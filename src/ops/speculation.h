#pragma once

#include "ops/batch.h"
#include "ops/sampling.h"

// The ops of speculative decoding, in the notation of ops.h. K is the number of draft tokens. A step is
// scheduled before the previous one has finished, so only the device knows a sequence's true length.
//
// Both ops write spans. `LocateTokens` must come between them and any op that takes those spans in a Batch.
namespace shunter {

/// Where a sequence's last step left it.
struct SpeculationState {
  int32_t length;  // The number of verified tokens.
  int32_t accepted;
  int32_t drafts;  // The number of drafts that follow the verified tokens.
};

/// Gives each decode span that is not padding its true `length` and `unused_drafts`.
struct ResumeSpans {
  Batch batch;
  Tensor speculation_states;  // [slots] of SpeculationState
};

/// Keeps a sequence's drafts for as long as they equal what the model sampled, and then one sample more.
///
/// A sample depends only on the logits, the seed and the position, so the kept tokens are those that would
/// have been drawn one at a time.
struct AcceptDrafts {
  Batch batch;
  Tensor settings;            // [S] of SamplingRow
  float synthetic_rate = -1;  // If not negative, the probability with which any draft is accepted.
  // This many places after the last kept token get copies of it, so that a step can run them without drafts.
  int most_drafts = 0;
  Tensor sampled;             // [scored rows] of Sampled. The rows that are not kept get a token of -1.
  Tensor history;             // As in LocateTokens. It holds the drafts, and gets the last kept token.
  Tensor speculation_states;  // out, [slots] of SpeculationState
  Tensor last_tokens;         // out, I32 [S]: the activation row that gave the last kept token
  // out, [K * S] of Span. Draft pass j has a one-token span for each sequence, whose logits give draft j, or
  // padding if the sequence samples nothing. K may be 0, and becomes each sequence's
  // `SpeculationState::drafts`.
  Tensor draft_spans;
};

/// The implementation of `AcceptDrafts` that both back ends share.
class Acceptance {
 public:
  explicit Acceptance(const AcceptDrafts& op)
      : spans_(op.batch.spans.data<Span>()),
        span_count_(op.batch.span_count()),
        scored_(op.batch.scored()),
        settings_(op.settings.data<SamplingRow>()),
        synthetic_rate_(op.synthetic_rate),
        most_drafts_(op.most_drafts),
        next_drafts_(static_cast<int>(op.draft_spans.size(0)) / span_count_),
        sampled_(op.sampled.data<Sampled>()),
        history_(op.history.data<int32_t>()),
        history_stride_(op.history.stride(0)),
        speculation_states_(op.speculation_states.data<SpeculationState>()),
        last_tokens_(op.last_tokens.data<int32_t>()),
        draft_spans_(op.draft_spans.data<Span>()) {}

  [[nodiscard]] SHUNTER_HOST_DEVICE int span_count() const { return span_count_; }

  SHUNTER_HOST_DEVICE void accept(int index) const {
    const Span span = spans_[index];
    const bool wanted = settings_[index].wanted != 0;
    const int rejected = wanted ? keep_tokens(index) : 0;
    last_tokens_[index] = span.first_token + span.token_count - 1 - rejected;
    for (int draft = 0; draft < next_drafts_; ++draft) {
      draft_spans_[draft * span_count_ + index] = {.slot = span.slot,
                                                   .first_token = index,
                                                   .token_count = 1,
                                                   .length = wanted ? span.length - rejected + draft : 0,
                                                   .first_page = span.first_page};
    }
  }

 private:
  /// Returns how many drafts it rejected.
  [[nodiscard]] SHUNTER_HOST_DEVICE int keep_tokens(int index) const {
    const Span span = spans_[index];
    const int drafts = scored_.count_of(index) - 1;
    const int first = span.length - drafts;
    int32_t* tokens = history_ + span.slot * history_stride_ + first;
    Sampled* sampled = sampled_ + scored_.first_of(index);
    const int masks = settings_[index].mask_count;
    const int given = drafts - span.unused_drafts;
    const int limit = masks > 0 && masks <= given ? masks - 1 : given;
    int accepted = 0;
    for (; accepted < limit; ++accepted) {
      const uint32_t bits = noise_bits(noise_key(settings_[index].seed, first + accepted), -1);
      const bool matches = synthetic_rate_ < 0 ? sampled[accepted].token == tokens[accepted]
                                               : static_cast<float>(bits >> 8U) * 0x1p-24F < synthetic_rate_;
      if (!matches) break;
      sampled[accepted].token = tokens[accepted];
    }
    for (int later = 0; later <= most_drafts_; ++later) tokens[accepted + later] = sampled[accepted].token;
    for (int later = accepted + 1; later <= drafts; ++later) sampled[later].token = -1;
    speculation_states_[span.slot] = {first + accepted + 1, accepted, next_drafts_};
    return drafts - accepted;
  }

  const Span* spans_;
  int span_count_;
  ScoredRows scored_;
  const SamplingRow* settings_;
  float synthetic_rate_;
  int most_drafts_;
  int next_drafts_;
  Sampled* sampled_;
  int32_t* history_;
  int64_t history_stride_;
  SpeculationState* speculation_states_;
  int32_t* last_tokens_;
  Span* draft_spans_;
};

/// What `ResumeSpans` does to one decode span.
SHUNTER_HOST_DEVICE inline void resume(Span& span, const SpeculationState* speculation_states) {
  if (span.length == 0) return;
  const SpeculationState state = speculation_states[span.slot];
  span.length = state.length + span.token_count - 1;
  span.unused_drafts = state.drafts < span.token_count ? span.token_count - 1 - state.drafts : 0;
}

}  // namespace shunter
