#pragma once

#include "ops/cpu/workers.h"
#include "ops/ngram_drafts.h"
#include "ops/save_states.h"

namespace shunter::cpu {

void ngram_drafts(Workers& workers, const NgramDrafts& op);
void save_states(Workers& workers, const SaveStates& op);

}  // namespace shunter::cpu
