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
                         const KvTransferSettings& kv_transfer, const HostTierShape& host_tier)
    : capacity_(capacity), requests_(count) {
  for (int dp_rank = 0; dp_rank < count; ++dp_rank) {
    if (host_tier.blocks > 0 && dp_rank % host_tier.dp_ranks_each == 0)
      pools_.push_back(std::make_shared<HostTier>(host_tier, capacity.has_mtp(), cache.report));
    schedulers_.emplace_back(capacity, cache, kv_transfer, directory_,
                             HostTierSeat{pools_.empty() ? nullptr : pools_.back(), dp_rank});
  }
}

void DpScheduler::add(Sequence sequence) {
  const auto load_of = [&](int dp_rank) {
    const Scheduler& scheduler = schedulers_[dp_rank];
    // DP ranks of equal cost take turns, so that a light load still fills every cache.
    return std::pair(scheduler.requests() * kRequestTokens + scheduler.prompt_backlog(), requests_[dp_rank]);
  };
  const auto count = static_cast<int>(schedulers_.size());
  int lightest = 0;
  for (int dp_rank = 1; dp_rank < count; ++dp_rank) {
    if (load_of(dp_rank) < load_of(lightest)) lightest = dp_rank;
  }
  const TokenView prompt = sequence.text.view();
  sequence.dp_rank = lightest;
  sequence.cached_on_arrival = schedulers_[lightest].cached_tokens(prompt);
  std::pair least = load_of(lightest);
  least.first -= sequence.cached_on_arrival;
  // Any other can win only with a longer prefix, which one lookup rules out.
  for (int dp_rank = 0; dp_rank < count; ++dp_rank) {
    if (dp_rank == lightest) continue;
    const auto [load, requests] = load_of(dp_rank);
    const int cached =
        schedulers_[dp_rank].cached_tokens(prompt, load - least.first + (requests < least.second ? 0 : 1));
    if (const std::pair cost{load - cached, requests}; cost < least)
      std::tie(least, sequence.dp_rank, sequence.cached_on_arrival) = std::tie(cost, dp_rank, cached);
  }
  ++requests_[sequence.dp_rank];
  sequence.arrival_step = steps_ + steps_in_flight();
  Scheduler& chosen = schedulers_[sequence.dp_rank];
  chosen.add(std::move(sequence));
}

Scheduler* DpScheduler::owner_of(RequestId id) {
  const auto found = directory_->by_id.find(id);
  return found == directory_->by_id.end() ? nullptr : &schedulers_[found->second->dp_rank];
}

void DpScheduler::cancel(RequestId id) {
  if (Scheduler* owner = owner_of(id)) owner->cancel(id);
}

void DpScheduler::set_paused(RequestId id, bool paused) {
  if (Scheduler* owner = owner_of(id)) owner->set_paused(id, paused);
}

void DpScheduler::reorder(RequestId id) {
  if (Scheduler* owner = owner_of(id)) owner->reorder(id);
}

std::optional<LateMasks> DpScheduler::guide(Guidance guidance) {
  Scheduler* owner = owner_of(guidance.request);
  return owner == nullptr ? std::nullopt : owner->guide(std::move(guidance));
}

bool DpScheduler::expects_late_masks() const {
  return std::ranges::any_of(in_flight_, [](const InFlightStep& step) { return step.has_late_masks; });
}

bool DpScheduler::steps_follow_masks() const {
  return !capacity_.runs_ahead_of_masks() && std::ranges::all_of(schedulers_, &Scheduler::has_only_guided);
}

bool DpScheduler::needs_output_first() const {
  return !in_flight_.empty() && in_flight_.back().has_masks && steps_follow_masks();
}

Seconds DpScheduler::wait_for_masks() const {
  Seconds longest{0};
  if (!steps_follow_masks()) return longest;
  for (const Scheduler& scheduler : schedulers_) longest = std::max(longest, scheduler.wait_for_masks());
  return longest;
}

void DpScheduler::finish_transfer(const FinishedTransfer& finished) {
  schedulers_.at(finished.dp_rank)
      .finish_transfer(finished.transfer_id, finished.complete, finished.cached_tokens,
                       finished.has_snapshot);
}

std::vector<TransferCommand> DpScheduler::take_transfer_commands() {
  std::vector<TransferCommand> transfer_commands;
  for (int32_t dp_rank = 0; dp_rank < std::ssize(schedulers_); ++dp_rank) {
    for (TransferCommand& transfer_command : schedulers_[dp_rank].take_transfer_commands())
      transfer_commands.emplace_back(std::move(transfer_command)).command.dp_rank = dp_rank;
  }
  return transfer_commands;
}

void DpScheduler::take_copy_commands(std::vector<CopyCommand>& commands) {
  for (const std::shared_ptr<HostTier>& pool : pools_) pool->take_commands(commands);
}

void DpScheduler::on_copies(const CopyProgress& progress) {
  HostTier& pool = *pools_.at(progress.dp_rank / pools_.at(0)->shape().dp_ranks_each);
  pool.resize(progress.pool);
  if (progress.finished == 0) return;
  pool.finish(progress.finished);
  schedulers_[progress.dp_rank].on_copies_ended();
}

bool DpScheduler::has_open_copies() const { return std::ranges::any_of(pools_, &HostTier::has_open_jobs); }

bool DpScheduler::reset_prefix_cache(bool keeps_host_tier) {
  if (!directory_->by_id.empty()) return false;
  for (Scheduler& scheduler : schedulers_) scheduler.evict_all(keeps_host_tier);
  for (const std::shared_ptr<HostTier>& pool : pools_) {
    if (!keeps_host_tier) pool->clear();
  }
  return true;
}

std::span<const StepPlan* const> DpScheduler::schedule() {
  const TraceRange range("schedule");
  std::vector<Demand> demands(schedulers_.size());
  if (schedulers_.size() > 1) std::ranges::transform(schedulers_, demands.begin(), &Scheduler::demand);
  const std::vector<int> budgets = prompt_budgets(demands, steps_ + steps_in_flight(), capacity_);
  std::vector<const StepPlan*> plans(schedulers_.size());
  std::ranges::transform(schedulers_, budgets, plans.begin(), [&](Scheduler& scheduler, int budget) {
    return scheduler.schedule(budget, draft_policy_.wants_drafts());
  });
  if (std::ranges::count(plans, nullptr) == std::ssize(plans)) return {};
  InFlightStep& step = in_flight_.emplace_back(InFlightStep{std::move(plans)});
  for (const StepPlan* plan : step.plans) {
    step.has_masks = step.has_masks || (plan != nullptr && !plan->masks.empty());
    step.has_late_masks = step.has_late_masks || (plan != nullptr && plan->late_mask_rows > 0);
  }
  return step.plans;
}

void DpScheduler::update_from_output(StepResult result, std::vector<Output>& outputs) {
  const TraceRange range("update_from_output");
  result.prompts.resize(schedulers_.size());
  size_t rows = 0;
  for (const std::vector<Sampled>& sampled : result.sampled)
    rows += sampled.size() / capacity_.samples_each();
  if (outputs.empty()) outputs.reserve(rows * capacity_.decode_width());
  std::vector<DraftOutlook> outlooks;
  for (size_t dp_rank = 0; dp_rank < schedulers_.size(); ++dp_rank) {
    if (in_flight_.front().plans[dp_rank] == nullptr) continue;
    schedulers_[dp_rank].update_from_output(result.sampled[dp_rank], outputs,
                                            std::move(result.prompts[dp_rank]));
    outlooks.push_back(schedulers_[dp_rank].draft_outlook());
  }
  draft_policy_.update(outlooks);
  in_flight_.pop_front();
  ++steps_;
  experts_touched_ = result.experts_touched;
}

SchedulerWork DpScheduler::work() const {
  SchedulerWork total;
  for (const Scheduler& scheduler : schedulers_) {
    total.sequences_scanned += scheduler.work().sequences_scanned;
    total.page_lookups += scheduler.work().page_lookups;
  }
  return total;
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
  for (const std::shared_ptr<HostTier>& pool : pools_) pool->add_stats(total.offload);
  return total;
}

}  // namespace shunter
