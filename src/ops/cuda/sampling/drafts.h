#pragma once

#include "ops/cuda/launch/kernels.h"
#include "ops/ngram_drafts.h"
#include "ops/save_states.h"

namespace shunter::cuda {

void ngram_drafts(const Queue& queue, const NgramDrafts& op);
void save_states(const Queue& queue, const SaveStates& op);

}  // namespace shunter::cuda
