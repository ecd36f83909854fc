#pragma once

#include <map>
#include <random>

#include "engine/scheduler/dp_scheduler.h"
#include "engine/support/toy_executor.h"

namespace shunter {

/// The host tier of ToyDevices, with copies at their worst: one ruins its destination as soon as it may
/// start, and reads its source only when it ends, which is when a test or a step asks for that.
class ToyHost {
 public:
  ToyHost(std::vector<ToyDevice>& devices, const HostTierShape& shape)
      : devices_(devices), shape_(shape), blocks_(devices.size() / shape.dp_ranks_each * shape.blocks) {}

  void run(const CopyCommand& command) {
    for (const CopyJob& job : command.jobs) jobs_[{command.dp_rank, job.id}] = job;
    for (const CopyJob& job : command.jobs) {
      if (std::ranges::none_of(job.after, [&](CopyId id) { return jobs_.contains({command.dp_rank, id}); }))
        copy(command.dp_rank, job, /*ruins=*/true);
    }
  }

  /// Ends a job, if it is open, after those that it follows.
  void finish(int dp_rank, CopyId id) {
    const auto job = jobs_.extract({dp_rank, id});
    if (!job) return;
    for (const CopyId earlier : job.mapped().after) finish(dp_rank, earlier);
    copy(dp_rank, job.mapped(), /*ruins=*/false);
    reports.push_back({dp_rank, id, {0, shape_.blocks}});
  }

  void finish_any(std::mt19937& random) {
    if (jobs_.empty()) return;
    const auto [dp_rank, id] = std::next(jobs_.begin(), static_cast<int>(random() % jobs_.size()))->first;
    finish(dp_rank, id);
  }

  [[nodiscard]] bool idle() const { return jobs_.empty(); }

  /// Does what a prefiller would for a decoder's order.
  void fill(const TransferCommand& order) {
    ToyDevice& device = devices_[order.command.dp_rank];
    const Reservation& into = order.command.reservation;
    uint64_t hash = 0;
    for (int position = 0; position + 1 < std::ssize(order.tokens); ++position) {
      hash = scramble(hash + order.tokens[position]);
      if (position / kPageTokens < into.first_page) continue;
      const int32_t page = into.pages.at(position / kPageTokens - into.first_page);
      device.cache_.at(page * kPageTokens + position % kPageTokens) = {hash, order.tokens[position + 1]};
    }
    device.states_.at(into.slot) = hash;
    device.spoilt_states_[into.slot] = false;
  }

  std::vector<CopyProgress> reports;  // The scheduler has yet to hear of these.

 private:
  /// A snapshot is in the first entry of each of its blocks.
  using Block = std::array<ToyDevice::Entry, kPageTokens>;

  Block& block_at(int dp_rank, int32_t block) {
    require(block >= 0 && block < shape_.blocks, "a copy names block ", block);
    return blocks_.at(dp_rank / shape_.dp_ranks_each * shape_.blocks + block);
  }

  void copy(int dp_rank, const CopyJob& job, bool ruins) {
    ToyDevice& device = devices_[dp_rank];
    const auto move = [&](ToyDevice::Entry& on_device, ToyDevice::Entry& on_host) {
      (job.is_load ? on_device : on_host) = ruins ? ToyDevice::Entry{} : job.is_load ? on_host : on_device;
    };
    for (size_t index = 0; index < job.pages.size(); ++index) {
      Block& block = block_at(dp_rank, job.page_blocks.at(index));
      for (int token = 0; token < kPageTokens; ++token)
        move(device.cache_.at(job.pages[index] * kPageTokens + token), block[token]);
    }
    if (job.state_blocks.empty()) return;
    ToyDevice::Entry state{.hash = device.states_.at(job.state_row),
                           .spoilt = device.spoilt_states_[job.state_row]};
    for (const int32_t block : job.state_blocks) {
      move(state, block_at(dp_rank, block)[0]);
      if (state.hash != block_at(dp_rank, job.state_blocks.front())[0].hash && job.is_load) break;
    }
    device.states_[job.state_row] = state.hash;
    device.spoilt_states_[job.state_row] = state.spoilt;
  }

  std::vector<ToyDevice>& devices_;
  HostTierShape shape_;
  std::vector<Block> blocks_;
  std::map<std::pair<int, CopyId>, CopyJob> jobs_;
};

/// A scheduler with a host tier, and their devices.
class OffloadRig {
 public:
  OffloadRig(const Capacity& capacity, const HostTierShape& shape, int dp_size = 1,
             EngineRole role = EngineRole::kBoth, const CacheSettings& cache = {})
      : scheduler(dp_size, capacity, cache, {.role = role}, shape),
        devices(dp_size, ToyDevice(capacity)),
        host(devices, shape) {}

  void resize(PoolSize size) {
    for (int dp_rank = 0; dp_rank < std::ssize(devices); ++dp_rank) scheduler.on_copies({dp_rank, 0, size});
  }

  /// Returns whether it launched a step.
  bool launch() {
    if (scheduler.steps_in_flight() == kStepsInFlight) return false;
    const auto plans = scheduler.schedule();
    send_copies();
    for (const TransferCommand& order : scheduler.take_transfer_commands()) {
      if (order.command.abort) continue;
      host.fill(order);
      transfers.push_back({order.command.dp_rank, order.command.transfer_id, true});
    }
    if (plans.empty()) return false;
    std::vector<std::vector<CopyId>>& awaited = awaited_.emplace_back();
    for (size_t dp_rank = 0; dp_rank < plans.size(); ++dp_rank) {
      const StepPlan& plan = plans[dp_rank] != nullptr ? *plans[dp_rank] : StepPlan{};
      devices[dp_rank].launch(plan);
      awaited.push_back(plan.awaited_copies);
      computed_tokens += plan.token_count;
      steps_that_waited += plan.awaited_copies.empty() ? 0 : 1;
    }
    return true;
  }

  /// With `fails`, the first row of the first DP rank reports NaN.
  std::vector<Output> collect(bool fails = false) {
    std::vector<Output> outputs;
    if (awaited_.empty()) return outputs;
    StepResult result;
    for (int dp_rank = 0; dp_rank < std::ssize(devices); ++dp_rank) {
      for (const CopyId id : awaited_.front()[dp_rank]) host.finish(dp_rank, id);
      result.sampled.push_back(devices[dp_rank].collect());
    }
    if (fails) result.sampled[0].at(0).logprob = NAN;
    awaited_.pop_front();
    scheduler.update_from_output(std::move(result), outputs);
    send_copies();
    return outputs;
  }

  void send_copies() {
    std::vector<CopyCommand> commands;
    scheduler.take_copy_commands(commands);
    for (const CopyCommand& command : commands) host.run(command);
  }

  /// Tells the scheduler of the copies and transfers that have ended.
  void report() {
    for (const CopyProgress& progress : std::exchange(host.reports, {})) scheduler.on_copies(progress);
    for (const FinishedTransfer& transfer : std::exchange(transfers, {})) scheduler.finish_transfer(transfer);
  }

  void finish_copies() {
    send_copies();
    while (!host.idle()) host.finish_any(random_);
    report();
  }

  /// Runs every request to its end, with copies that end between any two steps.
  std::vector<Output> drain() {
    std::vector<Output> outputs;
    for (int turn = 0; !scheduler.idle(); ++turn) {
      require(turn < 100'000, "the scheduler is stuck");
      launch();
      std::ranges::move(collect(), std::back_inserter(outputs));
      finish_copies();
    }
    return outputs;
  }

  DpScheduler scheduler;
  std::vector<ToyDevice> devices;
  ToyHost host;
  std::vector<FinishedTransfer> transfers;
  int64_t computed_tokens = 0;
  int steps_that_waited = 0;

 private:
  std::deque<std::vector<std::vector<CopyId>>> awaited_;  // [step in flight][DP rank]
  std::mt19937 random_{1};
};

}  // namespace shunter
