#include "engine/scheduler/draft_policy.h"

#include <algorithm>
#include <cmath>

namespace shunter {
namespace {

/// A step with drafts leaves the kernels that are tuned for one token a sequence. Each of the first few
/// drafts costs this share of `StepCost::fixed`.
constexpr double kDraftOverhead = 0.1;
constexpr int kDraftsWithOverhead = 4;

/// MTP drafts stay on for the first steps, until there is enough to judge them by.
constexpr int64_t kFirstSteps = 256;
/// Their acceptance is a mean over about this many steps.
constexpr double kRememberedSteps = 64;
/// While they are off, they are tried in the last `kProbeSteps` of each `kProbePeriod`.
constexpr int64_t kProbePeriod = 256;
constexpr int64_t kProbeSteps = 5;

}  // namespace

double DraftRecord::expected_of(int drafts) const {
  double expected = 0;
  for (int draft = 0; draft < drafts; ++draft) expected = precision_ * (1 + expected);
  return precision_ * expected;  // A step is in flight, and the repeat must outlast it.
}

DraftPolicy::DraftPolicy(const Capacity& capacity)
    : capacity_(capacity), wants_drafts_(!capacity.adapts_width || capacity.has_mtp()) {}

void DraftPolicy::update(std::span<const DraftOutlook> ranks) {
  if (!capacity_.adapts_width) return;
  DraftOutlook most;
  DraftOutlook total;
  for (const DraftOutlook& rank : ranks) {
    most.sequences = std::max(most.sequences, rank.sequences);
    most.pages = std::max(most.pages, rank.pages);
    total.sequences += rank.sequences;
    total.checked += rank.checked;
    total.accepted += rank.accepted;
    total.drafting += rank.drafting;
    total.expected += rank.expected;
  }
  if (total.sequences > 0)
    wants_drafts_ = capacity_.has_mtp() ? wants_mtp_drafts(most, total) : pays(most, total);
}

bool DraftPolicy::wants_mtp_drafts(const DraftOutlook& most, DraftOutlook total) {
  checked_ += total.checked - checked_ / kRememberedSteps;
  accepted_ += total.accepted - accepted_ / kRememberedSteps;
  total.drafting = total.sequences;
  total.expected = checked_ > 0 ? total.sequences * accepted_ / checked_ : 0;
  if (++steps_ <= kFirstSteps || pays(most, total)) {
    steps_off_ = 0;
    return true;
  }
  return steps_off_++ % kProbePeriod >= kProbePeriod - kProbeSteps;
}

bool DraftPolicy::pays(const DraftOutlook& most, const DraftOutlook& total) const {
  const StepCost& cost = capacity_.step_cost;
  // A row without a draft takes its place in every GEMM, but reaches no expert.
  const auto cost_with = [&](int drafts) {
    const double routed_tokens = total.sequences + drafts * total.drafting;
    return cost.fixed * (1 + kDraftOverhead * std::min(drafts, kDraftsWithOverhead)) +
           cost.experts * (1 - std::pow(1 - cost.expert_share, routed_tokens)) +
           most.sequences * (cost.per_sequence + (1 + drafts) * cost.per_token) + most.pages * cost.per_page +
           drafts * cost.per_draft;
  };
  return (total.sequences + total.expected) * cost_with(0) > total.sequences * cost_with(capacity_.drafts);
}

}  // namespace shunter
