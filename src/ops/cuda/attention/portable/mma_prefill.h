#pragma once

#include "base/formats.h"
#include "ops/cuda/launch/kernels.h"
#include "ops/gqa.h"
#include "ops/mla.h"

namespace shunter::cuda {

/// Where GQA's prefill spans leave their result: in `quantized`, if it is wanted and a head is whole blocks
/// of scales, and otherwise in `out`.
inline Matrix prefill_output(const Gqa& op) {
  return op.quantized && op.cache.keys.size(3) % kScaleBlock == 0 ? op.quantized : Matrix{op.out};
}

void expanded_mla_portable(const Queue& queue, const ExpandedMla& op);

}  // namespace shunter::cuda
