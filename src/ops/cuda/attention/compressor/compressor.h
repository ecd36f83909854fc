#pragma once

#include "ops/compressor.h"
#include "ops/cuda/launch/kernels.h"

namespace shunter::cuda {

void compress_and_cache(const Queue& queue, const CompressAndCache& op);

}  // namespace shunter::cuda
