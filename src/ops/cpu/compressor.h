#pragma once

#include "ops/compressor.h"
#include "ops/cpu/workers.h"

namespace shunter::cpu {

void compress_and_cache(Workers& workers, const CompressAndCache& op);

}  // namespace shunter::cpu
