#include "engine/crew.h"

#include "base/format_names.h"

#include <cmath>

#include "shunter/exchange_types.h"

namespace shunter {
namespace {

/// Says whose error it is, unless it names a rank already.
std::exception_ptr attributed(const std::exception& error, int rank, const EngineOptions& options) {
  const std::string cause = error.what();
  if (options.tensor_parallel_size * options.data_parallel_size == 1 || cause.starts_with("rank ") ||
      dynamic_cast<const comm::RankFailure*>(&error) != nullptr) {
    return std::current_exception();
  }
  const std::string named = text("rank ", rank, ": ", cause);
  return dynamic_cast<const InvalidInput*>(&error) != nullptr ? std::make_exception_ptr(InvalidInput(named))
                                                              : std::make_exception_ptr(Error(named));
}

}  // namespace

std::unique_ptr<ModelPlan> plan_model(const EngineOptions& options, int rank,
                                      std::shared_ptr<const ModelFiles> files) {
  const ModelPlan::Options wanted{
      .folder = options.model,
      .activations = options.dtype == "float32" ? DType::kF32 : DType::kBF16,
      .fp8_cache = options.kv_cache_dtype == "fp8",
      .random_weights = options.load_format == "dummy",
      .quantization = options.quantization.empty() ? Format::kPlain : format_named(options.quantization),
      .drafts = options.num_speculative_tokens,
      .draft_folder = options.draft_model,
      .shard = {{options.tensor_parallel_size, options.data_parallel_size}, rank},
      // A process that works alone has nobody to compare its weights with.
      .hashes_weights = options.nnodes > 1 || options.role != EngineRole::kBoth};
  return std::make_unique<ModelPlan>(wanted, std::move(files));
}

Crew::Crew(const Nodes& nodes, Muster& muster, Ending& ending, Listener listener,
           HandoffListener handoff_listener)
    : first_rank_(nodes.first_rank()),
      muster_(muster),
      ending_(ending),
      listener_(std::move(listener)),
      handoff_listener_(std::move(handoff_listener)),
      members_(nodes.ranks_each()) {}

Crew::~Crew() {
  for (Member& member : members_) {
    const std::scoped_lock lock(member.mutex);
    member.dismissed = true;
    member.changed.notify_one();
  }
}

std::pair<EngineInfo, Capacity> Crew::load(const EngineOptions& options, std::unique_ptr<ModelPlan> plan) {
  const int64_t each = plan->weight_bytes();  // The ranks' shares are all about the same size.
  const auto report_progress = [&] {
    int64_t done = 0;
    for (const Member& member : members_) done += std::llround(member.loaded * static_cast<double>(each));
    if (options.on_progress) options.on_progress(done, each * std::ssize(members_));
  };
  report_progress();

  EngineOptions for_ranks = options;
  for_ranks.on_progress = nullptr;
  const std::shared_ptr<const ModelFiles> files = plan->files();
  for (int index = 0; index < std::ssize(members_); ++index) {
    Member& member = members_[index];
    member.rank = first_rank_ + index;
    member.thread =
        std::jthread(&Crew::work, this, std::ref(member), for_ranks, std::exchange(plan, nullptr), files);
  }
  for (bool all_ready = false; !all_ready;) {
    {
      std::unique_lock lock(mutex_);
      all_ready =
          one_is_ready_.wait_for(lock, kEndingCheckInterval, [&] { return ready_ == std::ssize(members_); });
    }
    if (!all_ready) ending_.check();
    report_progress();
  }
  return figures_;
}

void Crew::give(int rank, std::shared_ptr<const StepOrder> order) {
  Member& member = members_.at(rank - first_rank_);
  const std::scoped_lock lock(member.mutex);
  member.orders.push_back(std::move(order));
  member.changed.notify_one();
}

void Crew::give(int rank, const HandoffCommand& command) {
  Member& member = members_.at(rank - first_rank_);
  const std::scoped_lock lock(member.courier_mutex);
  if (member.courier != nullptr) member.courier->obey(command);
}

void Crew::work(Member& member, const EngineOptions& options, std::unique_ptr<ModelPlan> plan,
                std::shared_ptr<const ModelFiles> files) {
  const comm::AllGather all_gather = [this, rank = member.rank](const Bytes& mine) {
    return muster_.gather(rank, mine);
  };
  const auto progress = [&](int64_t done, int64_t total) {
    ending_.check();
    member.loaded = static_cast<double>(done) / static_cast<double>(total);
  };
  const auto set_courier = [&](Courier* courier) {
    const std::scoped_lock lock(member.courier_mutex);
    member.courier = courier;
  };
  std::optional<StepRunner> runner;  // Freeing it can wait for the device, so a failure is told first.
  try {
    if (!plan) plan = plan_model(options, member.rank, files);
    files.reset();  // The files close with the last plan, so a deleted checkpoint frees its disk.
    auto rank = std::make_unique<Rank>(options, *plan, all_gather, progress);
    rank->hire_courier(options, *plan, handoff_listener_, ending_);
    runner.emplace(std::move(rank), plan->load_shape(), options);
    set_courier(runner->rank().courier());
    plan.reset();
    // On a shared GPU, allocating or capturing could wait for another rank's kernel, and that for this rank.
    all_gather({});
    runner->warm_up(Deadline(Seconds(options.startup_timeout_seconds)));
    all_gather({});
    {
      const std::scoped_lock lock(mutex_);
      if (member.rank == first_rank_) figures_ = {runner->rank().info(), runner->rank().capacity()};
      ++ready_;
      one_is_ready_.notify_one();
    }
    carry_out_orders(member, *runner);
  } catch (const std::exception& error) {
    ending_.fail(attributed(error, member.rank, options));
  }
  set_courier(nullptr);
}

void Crew::carry_out_orders(Member& member, StepRunner& runner) {
  while (true) {
    if (runner.oldest_is_done()) listener_(runner.collect());
    std::unique_lock lock(member.mutex);
    member.changed.wait(
        lock, [&] { return runner.steps_in_flight() > 0 || !member.orders.empty() || member.dismissed; });
    if (member.dismissed) return;
    if (member.orders.empty()) {
      lock.unlock();
      std::this_thread::yield();
      continue;
    }
    const std::shared_ptr<const StepOrder> order = std::move(member.orders.front());
    member.orders.pop_front();
    lock.unlock();
    runner.launch(*order);
  }
}

}  // namespace shunter
