#pragma once

#include "model/layers/decoder.h"
#include "model/prompt_rows.h"

namespace shunter {

/// Where drafts come from.
struct Drafting {
  int drafts = 0;          // The most that a sequence has.
  int shortest_ngram = 0;  // These two are as in NgramDrafts. With 0, the decoder's MTP layer drafts.
  int longest_ngram = 0;
  float synthetic_rate = -1;  // As in AcceptDrafts.

  /// The drafts that a step makes for each sequence. The MTP layer makes none in a step that verifies none.
  [[nodiscard]] int made_in(const Batch& batch) const {
    return longest_ngram > 0 ? drafts : batch.decode_width - 1;
  }
  /// The rows that `Sampler::out` needs.
  [[nodiscard]] int sampled_rows(const Batch& batch) const {
    return batch.scored_count() + made_in(batch) * batch.span_count();
  }
};

/// What turns a step's logits into tokens. The fields are as in FetchMasks, Sample and AcceptDrafts.
struct Sampler {
  Tensor settings;
  Tensor biases;
  Tensor mask_headers;
  Tensor host_masks;
  Tensor masks;  // Absent if no row is guided.
  Tensor history;
  Tensor speculation_states;
  Drafting drafting;
  Tensor out;  // Sampled records: the scored rows, then every span's first draft, its second, and so on.
  PromptRows prompt;
};

/// Queues a whole step: the model and its samples, and with speculation, the check of
/// its drafts and the making of the next. The host reads nothing in between, so all of it can be captured.
void queue_next_tokens(const Decoder& decoder, const Step& step, const Sampler& sampler);

}  // namespace shunter
