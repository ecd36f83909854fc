#pragma once

#include <map>

#include "engine/common/shutdown_state.h"
#include "engine/kv_offload/copy_lane.h"

namespace shunter {

/// Runs one rank's CopyJobs beside its steps, with a thread for loads and one for stores.
///
/// Only host threads ever wait: a step is queued layer by layer as its loads land, and a job starts once
/// those before it have ended. So no work on a GPU waits for a copy, and no copy for a step.
class CacheCopier {
 public:
  /// It allocates all that it needs of `device`, which must outlive it, as must `shutdown`.
  CacheCopier(Device& device, int sharers, HostLayout layout, Seconds timeout, ShutdownState& shutdown);
  ~CacheCopier();
  CacheCopier(const CacheCopier&) = delete;
  CacheCopier& operator=(const CacheCopier&) = delete;

  [[nodiscard]] const HostLayout& layout() const { return layout_; }
  /// `on_finished` is called on the copier's threads. `pool` must outlive the copier.
  void start(HostPool& pool, std::function<void(CopyId)> on_finished);

  // Any thread may call these.
  void execute(const CopyCommand& command);
  /// Returns once the stores among `jobs` have ended, and the loads have filled the first `layers` layers.
  void await(std::span<const CopyId> jobs, int64_t layers = INT64_MAX);

 private:
  struct Job {
    CopyJob copy;
    bool is_urgent = false;
    int64_t layers_done = 0;
    // Only its lane's thread uses these two.
    std::vector<CopyBatch> batches;
    size_t next_batch = 0;
  };

  void serve(CopyLane& lane, bool loads);
  // The caller of these two holds the lock.
  Job* next_job(bool loads);
  void make_urgent(CopyId id);

  const HostLayout layout_;
  const Seconds timeout_;
  ShutdownState& shutdown_;
  CopyLane load_lane_;
  CopyLane store_lane_;
  HostPool* pool_ = nullptr;
  std::function<void(CopyId)> on_finished_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<CopyId, Job> jobs_;  // Those that have not ended.
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace shunter
