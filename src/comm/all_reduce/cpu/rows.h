#pragma once

#include "comm/all_reduce/protocol/plan.h"

namespace shunter::comm {

/// Runs one call of an all-reduce on the calling thread.
void reduce_on_cpu(const ReducePlan& plan, const ReduceCall& call);

}  // namespace shunter::comm
