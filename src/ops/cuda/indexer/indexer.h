#pragma once

#include "ops/cuda/launch/kernels.h"
#include "ops/indexer.h"

namespace shunter::cuda {

void select_keys(const Queue& queue, const SelectKeys& op, bool has_wgmma);
void gather_lists(const Queue& queue, const GatherLists& op);

}  // namespace shunter::cuda
