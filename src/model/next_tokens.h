#pragma once

#include "model/layers/decoder.h"
#include "model/prompt_rows.h"

namespace shunter {

/// What turns a step's logits into tokens. The fields are as in FetchMasks, Sample and AcceptDrafts.
struct Sampler {
  Tensor settings;
  Tensor biases;
  Tensor mask_headers;
  Tensor host_masks;
  Tensor masks;  // Absent if no row is guided.
  Tensor history;
  Tensor speculation_states;
  float synthetic_rate = -1;
  Tensor out;  // Sampled records: the scored rows, then every span's first draft, its second, and so on.
  PromptRows prompt;

  /// The rows that `out` needs.
  static int rows_for(const Batch& batch) {
    return batch.scored_count() + (batch.decode_width - 1) * batch.span_count();
  }
};

/// Queues a whole step: the model and its samples, and if the batch's `decode_width` is above 1, the check of
/// its drafts and the making of the next. The host reads nothing in between, so all of it can be captured.
void queue_next_tokens(const Decoder& decoder, const Step& step, const Sampler& sampler);

}  // namespace shunter
