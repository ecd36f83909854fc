#pragma once

#include "ops/ops.h"

namespace shunter::cpu {

/// `stream` must come from `open_cpu`. A row's result has the same bits whatever else is in the batch,
/// however a prompt is cut into chunks, and for any number of threads.
std::unique_ptr<Ops> create_ops(Stream& stream);

}  // namespace shunter::cpu
