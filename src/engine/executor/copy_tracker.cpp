#include "engine/executor/copy_tracker.h"

#include <algorithm>
#include <climits>

#include "base/check.h"

namespace shunter {

CopyTracker::CopyTracker(std::shared_ptr<RequestQueue> queue, const Layout& layout)
    : queue_(std::move(queue)),
      tensor_(layout.tensor),
      pools_(layout.ranks(), {.ready = 0, .most = INT_MAX}) {}

void CopyTracker::on_command(const CopyCommand& command) {
  const std::scoped_lock lock(mutex_);
  for (const CopyJob& job : command.jobs) ranks_left_[{command.dp_rank, job.id}] = tensor_;
}

void CopyTracker::on_report(const CopyReport& report) {
  const std::scoped_lock lock(mutex_);
  // A rank's threads report in any order, but its pool only fills up towards a limit that only falls.
  PoolSize& own = pools_.at(report.rank);
  own = {std::max(own.ready, report.pool.ready), std::min(own.most, report.pool.most)};
  CopyProgress progress{static_cast<int32_t>(report.rank / tensor_), report.finished, own};
  for (const PoolSize& other : std::span(pools_).subspan(report.rank / tensor_ * tensor_, tensor_))
    progress.pool = {std::min(progress.pool.ready, other.ready), std::min(progress.pool.most, other.most)};
  if (report.finished != 0) {
    const std::pair job{progress.dp_rank, report.finished};
    if (--ranks_left_.at(job) > 0) return;
    ranks_left_.erase(job);
    finished_.notify_all();
  }
  queue_->report_copies(progress);
}

void CopyTracker::await(int dp_rank, std::span<const CopyId> jobs, const ShutdownState& shutdown,
                        Seconds timeout) {
  const auto have_finished = [&] {
    return std::ranges::none_of(jobs, [&](CopyId id) { return ranks_left_.contains({dp_rank, id}); });
  };
  const Deadline deadline(timeout);
  std::unique_lock lock(mutex_);
  while (!finished_.wait_for(lock, kShutdownCheckInterval, have_finished)) {
    shutdown.check();
    require(!deadline.passed(), "a step waited over ", timeout.count(), " s for DP rank ", dp_rank,
            "'s copies of the host tier");
  }
}

}  // namespace shunter
