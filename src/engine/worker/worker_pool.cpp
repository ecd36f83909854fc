#include "engine/worker/worker_pool.h"

#include <algorithm>

#include "device/trace_range.h"
#include "shunter/exchange_types.h"

namespace shunter {
namespace {

/// Puts the rank before an error's message, unless that names a rank already.
std::exception_ptr attributed(const std::exception& error, int rank, const Layout& layout) {
  const std::string cause = error.what();
  if (layout.ranks() == 1 || cause.starts_with("rank ") ||
      dynamic_cast<const comm::RankFailure*>(&error) != nullptr) {
    return std::current_exception();
  }
  const std::string named = text("rank ", rank, ": ", cause);
  return dynamic_cast<const InvalidInput*>(&error) != nullptr ? std::make_exception_ptr(InvalidInput(named))
                                                              : std::make_exception_ptr(Error(named));
}

/// A stalled file must be named well before the other nodes give up on this one.
Seconds storage_timeout(const EngineSettings& settings) {
  return std::max(settings.nodes.startup_timeout / 10, Seconds(1));
}

}  // namespace

std::unique_ptr<ModelPlan> plan_model(const EngineSettings& settings, int rank,
                                      std::shared_ptr<const ModelFiles> files) {
  const ModelSettings& model = settings.model;
  const ModelPlan::Options wanted{.folder = model.folder,
                                  .hf_overrides = model.hf_overrides,
                                  .activations = model.activations,
                                  .fp8_cache = model.fp8_kv_cache,
                                  .random_weights = model.load_format == LoadFormat::kDummy,
                                  .quantization = model.quantization,
                                  .drafts = settings.speculation.drafts,
                                  .has_ngram_drafts = settings.speculation.longest_ngram > 0,
                                  .draft_folder = settings.speculation.draft_folder,
                                  .shard = {settings.parallel.layout, rank},
                                  .hashes_weights = model.hashes_weights,
                                  .storage_timeout = storage_timeout(settings)};
  return std::make_unique<ModelPlan>(wanted, std::move(files));
}

WorkerPool::WorkerPool(const Nodes& nodes, Bootstrap& bootstrap, ShutdownState& shutdown, Listener listener,
                       ConnectorListener connector_listener, CopyListener copy_listener)
    : first_rank_(nodes.first_rank()),
      bootstrap_(bootstrap),
      shutdown_(shutdown),
      listener_(std::move(listener)),
      connector_listener_(std::move(connector_listener)),
      host_pools_(std::move(copy_listener), shutdown),
      workers_(nodes.ranks_each()) {}

WorkerPool::~WorkerPool() {
  for (Worker& worker : workers_) {
    const std::scoped_lock lock(worker.mutex);
    worker.stopping = true;
    worker.changed.notify_one();
  }
}

WorkerPool::RankInfo WorkerPool::load(const EngineSettings& settings, std::unique_ptr<ModelPlan> plan,
                                      const Progress& on_progress) {
  const int64_t each = plan->weight_bytes();  // The ranks' shares are all about the same size.
  const auto report_progress = [&] {
    int64_t done = 0;
    for (const Worker& worker : workers_)
      done += static_cast<int64_t>(worker.loaded * static_cast<double>(each));
    if (on_progress) on_progress(done, each * std::ssize(workers_));
  };
  report_progress();

  const std::shared_ptr<const ModelFiles> files = plan->files();
  const auto loader = std::make_shared<WeightLoader>(WeightLoader::Options{
      .ranks = static_cast<int>(workers_.size()), .timeout = storage_timeout(settings)});
  for (int index = 0; index < std::ssize(workers_); ++index) {
    Worker& worker = workers_[index];
    worker.rank = first_rank_ + index;
    worker.thread = std::jthread(&WorkerPool::work, this, std::ref(worker), settings,
                                 std::exchange(plan, nullptr), files, loader);
  }
  for (bool all_ready = false; !all_ready;) {
    {
      std::unique_lock lock(mutex_);
      if (ready_ < std::ssize(workers_)) one_has_advanced_.wait_for(lock, kShutdownCheckInterval);
      all_ready = ready_ == std::ssize(workers_);
    }
    if (!all_ready) shutdown_.check();
    report_progress();
  }
  return first_rank_info_;
}

void WorkerPool::send(int rank, std::shared_ptr<const SchedulerOutput> scheduled) {
  Worker& worker = workers_.at(rank - first_rank_);
  const std::scoped_lock lock(worker.mutex);
  worker.scheduler_outputs.push_back(std::move(scheduled));
  worker.changed.notify_one();
}

void WorkerPool::send(int rank, const ConnectorCommand& command) {
  Worker& worker = workers_.at(rank - first_rank_);
  const std::scoped_lock lock(worker.runner_mutex);
  if (worker.runner == nullptr) return;
  if (KvConnector* connector = worker.runner->rank().connector()) connector->execute(command);
}

void WorkerPool::send(int rank, const CopyCommand& command) {
  Worker& worker = workers_.at(rank - first_rank_);
  const std::scoped_lock lock(worker.runner_mutex);
  if (worker.runner != nullptr) worker.runner->rank().copier()->execute(command);
}

void WorkerPool::send(int rank, const SlotMasks& late) {
  Worker& worker = workers_.at(rank - first_rank_);
  const std::scoped_lock lock(worker.runner_mutex);
  if (worker.runner != nullptr) worker.runner->write_late_masks(late);
}

void WorkerPool::work(Worker& worker, const EngineSettings& settings, std::unique_ptr<ModelPlan> plan,
                      std::shared_ptr<const ModelFiles> files, std::shared_ptr<WeightLoader> loader) {
  const comm::AllGather all_gather = [this, rank = worker.rank](const Bytes& mine) {
    return bootstrap_.gather(rank, mine);
  };
  const auto progress = [&](int64_t done, int64_t total) {
    shutdown_.check();
    worker.loaded = static_cast<double>(done) / static_cast<double>(total);
    if (done == total) one_has_advanced_.notify_one();
  };
  const auto share_runner = [&](ModelRunner* shared) {
    const std::scoped_lock lock(worker.runner_mutex);
    worker.runner = shared;
  };
  // Freeing the runner can wait for the device, so it outlives the catch that reports a failure.
  std::optional<ModelRunner> runner;
  try {
    if (!plan) plan = plan_model(settings, worker.rank, files);
    files.reset();  // The files close with the last plan and the loader, so a deleted checkpoint frees its
                    // disk.
    auto rank = [&] {
      const TraceRange range("load_model");
      return std::make_unique<Rank>(settings, *plan, *loader, all_gather, progress);
    }();
    loader.reset();
    rank->open_connector(settings, *plan, connector_listener_, shutdown_);
    rank->join_host_tier(settings, host_pools_, all_gather);
    runner.emplace(std::move(rank), plan->load_shape(), settings.device, settings.speculation);
    share_runner(&*runner);
    plan.reset();
    // On a shared GPU, allocating or capturing could deadlock with a kernel that waits for this rank.
    all_gather({});
    runner->warm_up(Deadline(settings.nodes.startup_timeout));
    all_gather({});
    const Rank& ready = runner->rank();
    if (ready.copier() != nullptr) {
      host_pools_.start(worker.rank, *ready.copier());
      all_gather({});  // Node 0 may send copies as soon as its own ranks are ready.
    }
    {
      const std::scoped_lock lock(mutex_);
      if (worker.rank == first_rank_) first_rank_info_ = {ready.info(), ready.capacity(), ready.host_tier()};
      ++ready_;
      one_has_advanced_.notify_one();
    }
    run_steps(worker, *runner);
  } catch (const std::exception& error) {
    shutdown_.fail(attributed(error, worker.rank, settings.parallel.layout));
  }
  share_runner(nullptr);
}

void WorkerPool::run_steps(Worker& worker, ModelRunner& runner) {
  while (true) {
    if (runner.oldest_is_done()) listener_(runner.collect());
    std::unique_lock lock(worker.mutex);
    worker.changed.wait(lock, [&] {
      return runner.steps_in_flight() > 0 || !worker.scheduler_outputs.empty() || worker.stopping;
    });
    if (worker.stopping) return;
    if (worker.scheduler_outputs.empty()) {
      lock.unlock();
      std::this_thread::yield();
      continue;
    }
    const std::shared_ptr<const SchedulerOutput> scheduled = std::move(worker.scheduler_outputs.front());
    worker.scheduler_outputs.pop_front();
    lock.unlock();
    runner.launch(*scheduled);
  }
}

}  // namespace shunter
