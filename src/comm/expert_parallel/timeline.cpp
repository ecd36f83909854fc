#include "comm/expert_parallel/timeline.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/check.h"
#include "comm/expert_parallel/protocol/stages.h"
#include "shunter/exchange.h"

namespace shunter::comm {
namespace {

template <typename... Stages>
constexpr std::array<const char*, sizeof...(Stages)> names_of(const std::variant<Stages...>* /*list*/) {
  return {Stages::kName...};
}

constexpr auto kStageNames = names_of(static_cast<const Stage*>(nullptr));

}  // namespace

void HostTimeline::add(const Event& event) {
  if (!enabled()) return;
  const std::lock_guard lock(mutex_);
  events_[added_++ % events_.size()] = event;
}

std::vector<TimelineEvent> HostTimeline::merged_with(std::span<const StageTimes> stage_times,
                                                     int64_t device_to_host_ns) {
  const int64_t to_calendar =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1) - now_ns();
  std::vector<TimelineEvent> merged;
  const auto append = [&](const char* track, std::string name, int64_t begin_ns, int64_t end_ns) {
    merged.push_back({track, std::move(name), static_cast<double>(begin_ns + to_calendar) / 1e3,
                      static_cast<double>(end_ns + to_calendar) / 1e3});
  };
  for (const StageTimes& times : stage_times) {
    if (times.end_ns == 0) continue;
    const char* name = kStageNames.at(times.kind);
    append("device", times.chunk > 0 ? text(name, ", chunk ", times.chunk) : name,
           times.begin_ns + device_to_host_ns, times.end_ns + device_to_host_ns);
  }
  const std::lock_guard lock(mutex_);
  for (const Event& event : events_) {
    if (event.track == nullptr) continue;
    append(event.track, event.rank >= 0 ? text(event.name, event.rank) : event.name, event.begin_ns,
           event.end_ns);
  }
  std::ranges::stable_sort(merged, {}, &TimelineEvent::begin_us);
  return merged;
}

std::string perfetto_trace(std::span<const std::vector<TimelineEvent>> by_rank) {
  double origin = std::numeric_limits<double>::max();
  for (const auto& events : by_rank) {
    for (const TimelineEvent& event : events) origin = std::min(origin, event.begin_us);
  }
  nlohmann::json trace = nlohmann::json::array();
  const auto name = [&](const char* what, size_t process, size_t thread, const std::string& value) {
    trace.push_back(
        {{"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", {{"name", value}}}});
  };
  size_t threads = by_rank.size();
  for (size_t rank = 0; rank < by_rank.size(); ++rank) {
    name("process_name", rank + 1, 0, text("rank ", rank));
    // The events of one thread must not overlap, so a track has as many threads as it needs.
    struct Lane {
      size_t thread;
      double busy_until;
    };
    std::map<std::string, std::vector<Lane>> lanes;
    for (const TimelineEvent& event : by_rank[rank]) {
      std::vector<Lane>& track = lanes[event.track];
      auto lane =
          std::ranges::find_if(track, [&](const Lane& one) { return one.busy_until <= event.begin_us; });
      if (lane == track.end()) {
        lane = track.insert(lane, {++threads, 0});
        name("thread_name", rank + 1, threads, event.track);
      }
      lane->busy_until = event.end_us;
      trace.push_back({{"ph", "X"},
                       {"name", event.name},
                       {"cat", event.track},
                       {"pid", rank + 1},
                       {"tid", lane->thread},
                       {"ts", event.begin_us - origin},
                       {"dur", event.end_us - event.begin_us}});
    }
  }
  return nlohmann::json{{"traceEvents", std::move(trace)}}.dump();
}

}  // namespace shunter::comm
