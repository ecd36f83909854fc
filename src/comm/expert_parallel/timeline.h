#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "comm/expert_parallel/protocol/records.h"
#include "shunter/exchange_types.h"

namespace shunter::comm {

/// A ring of the latest events on the host, in `now_ns` times. Any thread may call it.
class HostTimeline {
 public:
  struct Event {
    const char* track = nullptr;
    const char* name = nullptr;
    int rank = -1;  ///< Unless this is -1, it is appended to the name.
    int64_t begin_ns = 0;
    int64_t end_ns = 0;
  };

  explicit HostTimeline(int64_t capacity) : events_(capacity) {}

  [[nodiscard]] bool enabled() const { return !events_.empty(); }
  void add(const Event& event);
  /// Returns these events and the device's, in order of their start.
  std::vector<TimelineEvent> merged_with(std::span<const StageTimes> stage_times, int64_t device_to_host_ns);

 private:
  std::mutex mutex_;
  std::vector<Event> events_;
  size_t added_ = 0;
};

}  // namespace shunter::comm
