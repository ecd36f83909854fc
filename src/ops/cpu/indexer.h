#pragma once

#include "ops/cpu/workers.h"
#include "ops/indexer.h"

namespace shunter::cpu {

void select_keys(Workers& workers, const SelectKeys& op);
void gather_lists(const GatherLists& op);

}  // namespace shunter::cpu
