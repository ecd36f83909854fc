#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <thread>

#include "engine/nodes/bootstrap.h"
#include "engine/worker/model_runner.h"

namespace shunter {

/// The ranks of this process. Each has a worker thread that loads its part of the model and then runs steps,
/// sleeping while it has none. A failure in one shuts the engine down.
class WorkerPool {
 public:
  /// It is called on a worker's thread, once for each step and in order.
  using Listener = std::function<void(RunnerOutput output)>;

  /// What a rank says of itself once it is ready.
  struct RankInfo {
    EngineInfo info;
    Capacity capacity;
    HostTierShape host_tier;
  };

  WorkerPool(const Nodes& nodes, Bootstrap& bootstrap, ShutdownState& shutdown, Listener listener,
             ConnectorListener connector_listener, CopyListener copy_listener);
  /// Shut the engine down first, so that no rank goes on waiting at start-up.
  ~WorkerPool();
  WorkerPool(const WorkerPool&) = delete;
  WorkerPool& operator=(const WorkerPool&) = delete;

  /// Returns once all ranks of this process are ready. `plan` and the result are the first rank's.
  RankInfo load(const EngineSettings& settings, std::unique_ptr<ModelPlan> plan, const Progress& on_progress);
  /// Any thread may call it.
  void send(int rank, std::shared_ptr<const SchedulerOutput> scheduled);
  /// Any thread may call it. The rank's KV connector gets the command at once, even in the middle of a step.
  void send(int rank, const ConnectorCommand& command);
  /// The same for the rank's copies of the host tier.
  void send(int rank, const CopyCommand& command);
  /// Any thread may call it, and copies the masks itself, since the rank's thread may be in the middle of a
  /// step.
  void send(int rank, const SlotMasks& late);

 private:
  struct Worker {
    int rank = 0;
    std::atomic<double> loaded = 0;  // The fraction of its weights that it has loaded.
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::shared_ptr<const SchedulerOutput>> scheduler_outputs;
    bool stopping = false;
    std::mutex runner_mutex;
    ModelRunner* runner = nullptr;  // It is set while other threads may use the runner.
    std::jthread thread;
  };

  /// Without a `plan`, it makes one from `files`.
  void work(Worker& worker, const EngineSettings& settings, std::unique_ptr<ModelPlan> plan,
            std::shared_ptr<const ModelFiles> files, std::shared_ptr<WeightLoader> loader);
  void run_steps(Worker& worker, ModelRunner& runner);

  int first_rank_;
  Bootstrap& bootstrap_;
  ShutdownState& shutdown_;
  Listener listener_;
  ConnectorListener connector_listener_;
  std::mutex mutex_;
  std::condition_variable one_has_advanced_;  // A rank has its weights, or is ready.
  int ready_ = 0;
  RankInfo first_rank_info_;
  HostPools host_pools_;
  std::vector<Worker> workers_;
};

/// Throws InvalidInput if the model is broken or cannot take the layout.
std::unique_ptr<ModelPlan> plan_model(const EngineSettings& settings, int rank,
                                      std::shared_ptr<const ModelFiles> files = nullptr);

}  // namespace shunter
