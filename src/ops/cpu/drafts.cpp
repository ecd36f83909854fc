// The ops that follow the check of a step's drafts.

#include "ops/cpu/drafts.h"

#include <algorithm>

namespace shunter::cpu {

void ngram_drafts(Workers& workers, const NgramDrafts& op) {
  const NgramSearch search(op);
  workers.for_each(op.spans.size(0), [&](int64_t task, Scratch& /*scratch*/) {
    const auto index = static_cast<int>(task);
    const int32_t* text = search.text(index);
    const int length = search.length(index);
    NgramSearch::Match best = 0;
    for (int position = 0; position < length - 1; ++position)
      best = std::max(best, search.match_at(text, length, position));
    search.write_drafts(index, best);
  });
}

void save_states(Workers& workers, const SaveStates& op) {
  for (const StateCopy& copy : op.copies) {
    if (op.speculation_states &&
        !has_just_passed(op.speculation_states.data<SpeculationState>()[copy.slot], copy.to.length))
      continue;
    workers.for_each(op.tensors.size(0), [&](int64_t index, Scratch& /*scratch*/) {
      const auto [data, row_bytes] = op.tensors.data<StateRows>()[index];
      std::copy_n(data + copy.slot * row_bytes, row_bytes, data + copy.to.row * row_bytes);
    });
  }
}

}  // namespace shunter::cpu
