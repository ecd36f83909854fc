#include "engine/kv_offload/cache_copier.h"

#include <algorithm>

#include "base/check.h"
#include "device/trace_range.h"

namespace shunter {
namespace {

/// Stores that no request waits for leave the device's memory and its bus to the steps for most of the time:
/// each batch is followed by a pause this many times as long.
constexpr int kPauseRatio = 2;
/// A batch that was slow because it waited for an SM does not earn a longer pause than this.
constexpr Seconds kLongestPause{0.003};

}  // namespace

CacheCopier::CacheCopier(Device& device, int sharers, HostLayout layout, Seconds timeout,
                         ShutdownState& shutdown)
    : layout_(std::move(layout)),
      timeout_(timeout),
      shutdown_(shutdown),
      load_lane_(device, sharers, layout_, /*loads=*/true),
      store_lane_(device, sharers, layout_, /*loads=*/false) {}

CacheCopier::~CacheCopier() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

void CacheCopier::start(HostPool& pool, std::function<void(CopyId)> on_finished) {
  pool_ = &pool;
  on_finished_ = std::move(on_finished);
  for (const bool loads : {true, false}) {
    threads_.emplace_back([this, loads] {
      try {
        serve(loads ? load_lane_ : store_lane_, loads);
      } catch (const std::exception&) {
        shutdown_.fail(std::current_exception());
      }
    });
  }
}

void CacheCopier::execute(const CopyCommand& command) {
  int32_t last_block = -1;
  const std::scoped_lock lock(mutex_);
  for (const CopyJob& job : command.jobs) {
    jobs_[job.id].copy = job;
    for (const int32_t block : job.page_blocks) last_block = std::max(last_block, block);
    for (const int32_t block : job.state_blocks) last_block = std::max(last_block, block);
    for (const CopyId earlier : job.after) make_urgent(earlier);
  }
  for (const CopyId id : command.urgent) make_urgent(id);
  pool_->use(last_block);
  changed_.notify_all();
}

void CacheCopier::await(std::span<const CopyId> jobs, int64_t layers) {
  const auto is_far_enough = [&](CopyId id) {
    const auto found = jobs_.find(id);
    return found == jobs_.end() || (found->second.copy.is_load && found->second.layers_done >= layers);
  };
  std::unique_lock lock(mutex_);
  if (std::ranges::all_of(jobs, is_far_enough)) return;
  const TraceRange range("wait_for_host_tier");
  for (const CopyId id : jobs) make_urgent(id);
  changed_.notify_all();
  const Deadline deadline(timeout_);
  while (!changed_.wait_for(lock, kShutdownCheckInterval,
                            [&] { return std::ranges::all_of(jobs, is_far_enough); })) {
    shutdown_.check();
    require(!deadline.passed(), "a step waited over ", timeout_.count(), " s for copies of the host tier");
  }
}

void CacheCopier::serve(CopyLane& lane, bool loads) {
  Deadline pause{Seconds(0)};
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    Job* job = next_job(loads);
    if (job == nullptr) {
      changed_.wait(lock);
      continue;
    }
    const bool is_urgent = job->is_urgent;
    if (!loads && !is_urgent && !pause.passed()) {
      changed_.wait_for(lock, pause.left());
      continue;
    }
    lock.unlock();
    if (job->batches.empty()) job->batches = lane.plan(job->copy, /*by_layer=*/loads && is_urgent);
    const CopyBatch& batch = job->batches.at(job->next_batch++);
    const auto start = std::chrono::steady_clock::now();
    lane.run(batch, *pool_, is_urgent, Deadline(timeout_));
    pause =
        Deadline(std::min<Seconds>(kPauseRatio * (std::chrono::steady_clock::now() - start), kLongestPause));
    lock.lock();
    job->layers_done = batch.layers_done;
    changed_.notify_all();
    if (job->next_batch < job->batches.size()) continue;
    const CopyId id = job->copy.id;
    jobs_.erase(id);
    lock.unlock();
    on_finished_(id);
    lock.lock();
  }
}

/// The oldest urgent job that can start, or else the oldest that can.
CacheCopier::Job* CacheCopier::next_job(bool loads) {
  Job* oldest = nullptr;
  for (auto& [id, job] : jobs_) {
    if (job.copy.is_load != loads ||
        std::ranges::any_of(job.copy.after, [&](CopyId earlier) { return jobs_.contains(earlier); }))
      continue;
    if (job.is_urgent) return &job;
    if (oldest == nullptr) oldest = &job;
  }
  return oldest;
}

void CacheCopier::make_urgent(CopyId id) {
  if (const auto found = jobs_.find(id); found != jobs_.end()) found->second.is_urgent = true;
}

}  // namespace shunter
