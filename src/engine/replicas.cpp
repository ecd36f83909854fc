#include "engine/replicas.h"

#include <algorithm>

namespace shunter {
namespace {

/// What a request adds to a replica's load, in prompt tokens. So a prefix of 2,048 cached tokens is worth
/// joining a replica that has up to 8 more requests than the least loaded.
constexpr int64_t kRequestTokens = 256;

}  // namespace

Replicas::Replicas(int count, const Capacity& capacity, bool reuse_prefixes) : requests_(count) {
  for (int replica = 0; replica < count; ++replica) schedulers_.emplace_back(capacity, reuse_prefixes);
}

void Replicas::add(std::unique_ptr<Sequence> sequence) {
  size_t best = 0;
  std::pair<int64_t, int64_t> least{INT64_MAX, 0};
  for (size_t replica = 0; schedulers_.size() > 1 && replica < schedulers_.size(); ++replica) {
    const Scheduler& scheduler = schedulers_[replica];
    const int64_t load = scheduler.requests() * kRequestTokens + scheduler.prompt_backlog();
    // Among equals they take turns, so that a light load still fills every cache.
    const std::pair cost{load - scheduler.cached_tokens(sequence->salted()), requests_[replica]};
    if (cost < least) std::tie(least, best) = std::tie(cost, replica);
  }
  ++requests_[best];
  schedulers_[best].add(std::move(sequence));
}

void Replicas::cancel(RequestId id) {
  for (Scheduler& scheduler : schedulers_) scheduler.cancel(id);
}

void Replicas::guide(Guidance& guidance) {
  for (Scheduler& scheduler : schedulers_) scheduler.guide(guidance);
}

bool Replicas::must_land_first() const {
  return std::ranges::any_of(schedulers_, &Scheduler::must_land_first);
}

Seconds Replicas::wait_for_masks() const {
  Seconds longest{0};
  for (const Scheduler& scheduler : schedulers_) longest = std::max(longest, scheduler.wait_for_masks());
  return longest;
}

void Replicas::reorder(RequestId id) {
  for (Scheduler& scheduler : schedulers_) scheduler.reorder(id);
}

void Replicas::settle(const Settlement& settlement) {
  schedulers_.at(settlement.replica).settle(settlement.ticket, settlement.complete);
}

std::vector<Errand> Replicas::take_errands() {
  std::vector<Errand> errands;
  for (int32_t replica = 0; replica < std::ssize(schedulers_); ++replica) {
    for (Errand& errand : schedulers_[replica].take_errands())
      errands.emplace_back(std::move(errand)).command.replica = replica;
  }
  return errands;
}

std::span<const StepPlan* const> Replicas::schedule() {
  std::vector<const StepPlan*> plans;
  plans.reserve(schedulers_.size());
  for (Scheduler& scheduler : schedulers_) plans.push_back(scheduler.schedule());
  if (std::ranges::count(plans, nullptr) == std::ssize(plans)) return {};
  return in_flight_.emplace_back(std::move(plans));
}

void Replicas::land(StepResult result, std::vector<Output>& outputs) {
  result.prompts.resize(schedulers_.size());
  for (size_t replica = 0; replica < schedulers_.size(); ++replica) {
    if (in_flight_.front()[replica] != nullptr)
      schedulers_[replica].land(result.sampled[replica], outputs, std::move(result.prompts[replica]));
  }
  in_flight_.pop_front();
  ++steps_;
  experts_touched_ = result.experts_touched;
}

EngineStats Replicas::stats() const {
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
