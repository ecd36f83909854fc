#pragma once

#include "ops/batch.h"
#include "ops/sampling.h"
#include "ops/speculation.h"

namespace shunter {

/// Drafts from a sequence's own text. It follows `AcceptDrafts`, in the notation of speculation.h.
///
/// For each wanted span it finds the longest earlier occurrence of the sequence's last `shortest` to
/// `longest` tokens, and of those the latest. The drafts are the K tokens that came after it. Where the text
/// ends before them, the drafts go on from their own start, as a text that repeats would.
struct NgramDrafts {
  Tensor spans;     // [S] of Span
  Tensor settings;  // [S] of SamplingRow
  int shortest = 1;
  int longest = 1;
  // For benchmarks: a sequence without a match takes its drafts from a random place of its text.
  bool always_drafts = false;
  Tensor history;             // As in LocateTokens. It gets the drafts.
  Tensor speculation_states;  // [slots] of SpeculationState. A sequence with a match gets `drafts`.
  // [K * S] of Sampled: every span's first draft, its second, and so on. The tokens are -1 without a match.
  Tensor out;
};

/// The parts of `NgramDrafts` that both back ends share.
class NgramSearch {
 public:
  /// Orders matches by length and then by place. 0 is no match.
  using Match = uint64_t;

  explicit NgramSearch(const NgramDrafts& op)
      : spans_(op.spans.data<Span>()),
        settings_(op.settings.data<SamplingRow>()),
        span_count_(static_cast<int>(op.spans.size(0))),
        drafts_(static_cast<int>(op.out.size(0) / op.spans.size(0))),
        shortest_(op.shortest),
        longest_(op.longest),
        always_drafts_(op.always_drafts),
        history_(op.history.data<int32_t>()),
        history_stride_(op.history.stride(0)),
        speculation_states_(op.speculation_states.data<SpeculationState>()),
        out_(op.out.data<Sampled>()) {}

  [[nodiscard]] SHUNTER_HOST_DEVICE int32_t* text(int index) const {
    return history_ + spans_[index].slot * history_stride_;
  }
  /// It is 0 for a span that samples nothing.
  [[nodiscard]] SHUNTER_HOST_DEVICE int length(int index) const {
    return settings_[index].wanted != 0 ? speculation_states_[spans_[index].slot].length : 0;
  }

  /// How well the tokens up to `position` match the end of the text.
  [[nodiscard]] SHUNTER_HOST_DEVICE Match match_at(const int32_t* text, int length, int position) const {
    int equal = 0;
    while (equal < longest_ && equal <= position && text[position - equal] == text[length - 1 - equal])
      ++equal;
    return equal < shortest_ ? 0 : Match{static_cast<uint32_t>(equal)} << 32U | (position + 1U);
  }

  SHUNTER_HOST_DEVICE void write_drafts(int index, Match best) const {
    const int end = length(index);
    auto source = static_cast<int>(best & 0xFFFFFFFFU);
    if (source == 0 && always_drafts_ && end > 1)
      source = 1 + static_cast<int>(random_bits(settings_[index].seed, end) % (end - 1U));
    int32_t* tokens = text(index);
    for (int draft = 0; draft < drafts_; ++draft) {
      Sampled& out = out_[draft * span_count_ + index];
      out.logprob = 0;
      out.token = source == 0 ? -1 : tokens[source + draft % (end - source)];
      if (source != 0) tokens[end + draft] = out.token;
    }
    if (source != 0) speculation_states_[spans_[index].slot].drafts = drafts_;
  }

 private:
  const Span* spans_;
  const SamplingRow* settings_;
  int span_count_;
  int drafts_;
  int shortest_;
  int longest_;
  bool always_drafts_;
  int32_t* history_;
  int64_t history_stride_;
  SpeculationState* speculation_states_;
  Sampled* out_;
};

}  // namespace shunter
