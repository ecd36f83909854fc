#pragma once

#include <functional>

#include "engine/kv_cache/copy_job.h"
#include "shunter/transfer_types.h"

namespace shunter {

/// One rank's share of a CopyProgress. It is encoded as it lies in memory.
struct CopyReport {
  int64_t rank = 0;
  CopyId finished = 0;
  PoolSize pool;
};

/// It is called on the threads that copy and pin.
using CopyListener = std::function<void(const CopyReport& report)>;

transfer::Bytes encode(const CopyCommand& command);
CopyCommand decode_copy_command(transfer::ByteView bytes);

}  // namespace shunter
