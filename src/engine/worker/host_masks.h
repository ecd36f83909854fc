#pragma once

#include <mutex>

#include "base/tensor.h"
#include "engine/scheduler/slot_masks.h"

namespace shunter {

/// One rank's masks in host memory, where a step's `FetchMasks` finds them.
///
/// No write can tear what a step reads. A step reads a slot only if it sees its own ticket, and the slot's
/// next masks depend on that step's token.
class HostMasks {
 public:
  /// The arguments are those of FetchMasks.
  HostMasks(const Tensor& headers, const Tensor& masks);

  /// For a step that is about to be launched.
  void write(const SlotMasks& row);
  /// For a step that may be running or have ended. Any thread may call it. It is ignored if a later step's
  /// masks have overtaken it.
  void write_late(const SlotMasks& row);
  /// Whether a step that has ended got its masks.
  [[nodiscard]] bool were_fetched(int32_t slot, uint32_t ticket) const;

 private:
  void store(const SlotMasks& row);

  Tensor headers_;
  Tensor masks_;
  std::mutex mutex_;
};

}  // namespace shunter
