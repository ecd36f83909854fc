#include "engine/scheduler/dp_scheduler.h"

#include <algorithm>

#include "device/trace_range.h"

namespace shunter {
namespace {

/// What a request adds to a DP rank's load, in prompt tokens. So a prefix of 2,048 cached tokens is worth
/// joining a DP rank that has up to 8 more requests than the least loaded.
constexpr int64_t kRequestTokens = 256;

}  // namespace

DpScheduler::DpScheduler(int count, const Capacity& capacity, const CacheSettings& cache,
                         const KvTransferSettings& kv_transfer)
    : capacity_(capacity), requests_(count) {
  for (int dp_rank = 0; dp_rank < count; ++dp_rank) schedulers_.emplace_back(capacity, cache, kv_transfer);
}

void DpScheduler::add(Sequence sequence) {
  size_t best = 0;
  std::pair<int64_t, int64_t> least{INT64_MAX, 0};
  for (size_t dp_rank = 0; schedulers_.size() > 1 && dp_rank < schedulers_.size(); ++dp_rank) {
    const Scheduler& scheduler = schedulers_[dp_rank];
    const int64_t load = scheduler.requests() * kRequestTokens + scheduler.prompt_backlog();
    const int cached = scheduler.cached_tokens(sequence.text.view());
    // DP ranks of equal cost take turns, so that a light load still fills every cache.
    const std::pair cost{load - cached, requests_[dp_rank]};
    if (cost < least) std::tie(least, best, sequence.cached_on_arrival) = std::tie(cost, dp_rank, cached);
  }
  ++requests_[best];
  sequence.arrival_step = steps_ + steps_in_flight();
  schedulers_[best].add(std::move(sequence));
}

void DpScheduler::cancel(RequestId id) {
  for (Scheduler& scheduler : schedulers_) scheduler.cancel(id);
}

void DpScheduler::set_paused(RequestId id, bool paused) {
  for (Scheduler& scheduler : schedulers_) scheduler.set_paused(id, paused);
}

void DpScheduler::guide(Guidance& guidance) {
  for (Scheduler& scheduler : schedulers_) scheduler.guide(guidance);
}

bool DpScheduler::needs_output_first() const {
  return std::ranges::any_of(schedulers_, &Scheduler::needs_output_first);
}

Seconds DpScheduler::wait_for_masks() const {
  Seconds longest{0};
  for (const Scheduler& scheduler : schedulers_) longest = std::max(longest, scheduler.wait_for_masks());
  return longest;
}

void DpScheduler::reorder(RequestId id) {
  for (Scheduler& scheduler : schedulers_) scheduler.reorder(id);
}

void DpScheduler::finish_transfer(const FinishedTransfer& finished) {
  schedulers_.at(finished.dp_rank).finish_transfer(finished.transfer_id, finished.complete);
}

std::vector<TransferCommand> DpScheduler::take_transfer_commands() {
  std::vector<TransferCommand> transfer_commands;
  for (int32_t dp_rank = 0; dp_rank < std::ssize(schedulers_); ++dp_rank) {
    for (TransferCommand& transfer_command : schedulers_[dp_rank].take_transfer_commands())
      transfer_commands.emplace_back(std::move(transfer_command)).command.dp_rank = dp_rank;
  }
  return transfer_commands;
}

std::span<const StepPlan* const> DpScheduler::schedule() {
  const TraceRange range("schedule");
  std::vector<Demand> demands(schedulers_.size());
  if (schedulers_.size() > 1) std::ranges::transform(schedulers_, demands.begin(), &Scheduler::demand);
  const std::vector<int> budgets = prompt_budgets(demands, steps_ + steps_in_flight(), capacity_);
  std::vector<const StepPlan*> plans(schedulers_.size());
  std::ranges::transform(schedulers_, budgets, plans.begin(), &Scheduler::schedule);
  if (std::ranges::count(plans, nullptr) == std::ssize(plans)) return {};
  return in_flight_.emplace_back(std::move(plans));
}

void DpScheduler::update_from_output(StepResult result, std::vector<Output>& outputs) {
  const TraceRange range("update_from_output");
  result.prompts.resize(schedulers_.size());
  for (size_t dp_rank = 0; dp_rank < schedulers_.size(); ++dp_rank) {
    if (in_flight_.front()[dp_rank] != nullptr)
      schedulers_[dp_rank].update_from_output(result.sampled[dp_rank], outputs,
                                              std::move(result.prompts[dp_rank]));
  }
  in_flight_.pop_front();
  ++steps_;
  experts_touched_ = result.experts_touched;
}

EngineStats DpScheduler::stats() const {
  EngineStats total{.steps = steps_, .experts_touched = experts_touched_, .requests_by_replica = requests_};
  for (const Scheduler& scheduler : schedulers_) {
    const EngineStats own = scheduler.stats();
    total.running += own.running;
    total.waiting += own.waiting;
    total.pages_in_use += own.pages_in_use;
    total.pages_total += own.pages_total;
    total.prompt_tokens += own.prompt_tokens;
    total.cached_prompt_tokens += own.cached_prompt_tokens;
    total.generation_tokens += own.generation_tokens;
    total.preemptions += own.preemptions;
    total.drafts += own.drafts;
    total.accepted_by_position.resize(own.accepted_by_position.size());
    for (size_t place = 0; place < own.accepted_by_position.size(); ++place)
      total.accepted_by_position[place] += own.accepted_by_position[place];
  }
  return total;
}

}  // namespace shunter
