#pragma once

#include <memory>

#include "comm/all_reduce/protocol/plan.h"
#include "comm/expert_parallel/protocol/stages.h"
#include "device/host_written.h"
#include "device/multicast.h"
#include "device/sharing.h"
#include "shunter/exchange.h"

namespace shunter::comm {

/// What one rank's exchanges and all-reduces need of its device. Several threads may call it at once.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual SharedAllocator& device_memory() = 0;
  /// Host memory that stages can read and write.
  virtual SharedAllocator& host_memory() = 0;
  virtual HostWrittenWords allocate_words(int64_t count) = 0;

  // These copy whole words from and to device memory. They wait for no stage, and one may run meanwhile.
  virtual void read(void* to, const void* from, int64_t bytes) = 0;
  virtual void write(void* to, const void* from, int64_t bytes) = 0;

  virtual void run(const Plan& plan, const Stage& stage, int serial, StreamHandle stream) = 0;
  virtual void reduce(const ReducePlan& plan, const ReduceCall& call, StreamHandle stream) = 0;
  /// How many lanes (thread blocks) of an all-reduce can be resident at once.
  [[nodiscard]] virtual int reduce_lanes(int /*hidden*/) const { return 1; }
  /// Returns null on the CPU. Throws the reason if this GPU has no NVLink multicast.
  virtual std::unique_ptr<Multicast> open_multicast(int /*members*/, Reach /*reach*/) { return nullptr; }

  // These wait for queued stages, whose own timeouts bound the wait.
  virtual void wait_for(StreamHandle /*stream*/) {}
  virtual void wait_for_all() {}

  /// What to add to the device's `now_ns` to get the host's.
  virtual int64_t clock_offset_ns(StreamHandle /*stream*/) { return 0; }
};

std::unique_ptr<Backend> cpu_backend();
/// An `sms` of 0 means all SMs. Throws InvalidInput, with the reason, if that GPU cannot be used.
std::unique_ptr<Backend> cuda_backend(int gpu, int sms);

}  // namespace shunter::comm
