#include <numeric>
#include <utility>
#include <vector>

#include "ops/cpu/elements.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/ranking.h"

namespace shunter::cpu {
namespace {

void drop_worst_groups(const ScoreRule& rule, std::span<float> scores) {
  if (rule.kept_groups == rule.groups) return;
  const size_t size = scores.size() / rule.groups;
  std::array<float, kMostExpertGroups> sums{};
  std::array<int32_t, kMostExpertGroups> order{};
  for (int group = 0; group < rule.groups; ++group) {
    const std::span own = scores.subspan(group * size, size);
    rank_best(own, std::span(order).first(2));
    sums[group] = own[order[0]] + own[order[1]];
  }
  rank_best(std::span(sums).first(rule.groups), std::span(order).first(rule.groups));
  for (int place = rule.kept_groups; place < rule.groups; ++place)
    std::ranges::fill(scores.subspan(order[place] * size, size), -INFINITY);
}

float shared_weight(const SharedChoice& shared, int64_t token, Scratch& scratch) {
  if (!shared.gate) return 1;
  const int64_t hidden = shared.input.size(1);
  const auto [row] = scratch.floats(hidden);
  load(shared.input, {token, 0, hidden}, row);
  return sigmoid(std::inner_product(row, row + hidden, shared.gate.data<float>(), 0.0F));
}

float score_of(Scoring scoring, float logit) {
  if (scoring == Scoring::kSigmoid) return sigmoid(logit);
  return std::sqrt(std::max(logit, 0.0F) + std::log1p(std::exp(-std::abs(logit))));
}

void merge_repeats(std::span<int32_t> experts, std::span<float> weights) {
  for (size_t i = 1; i < experts.size(); ++i) {
    const size_t first = std::ranges::find(experts, experts[i]) - experts.begin();
    if (first == i) continue;
    weights[first] += std::exchange(weights[i], 0.0F);
    experts[i] = -1;
  }
}

void choose_experts(const Route& op, int64_t token, Scratch& scratch) {
  const int64_t expert_count = op.logits.size(1);
  const int64_t choices = op.experts.size(1);
  const int64_t top_k = op.top_k();
  const std::span chosen_ids(op.experts.data<int32_t>() + token * choices, choices);
  const std::span weights(op.weights.data<float>() + token * choices, choices);
  if (op.positions.data<int32_t>()[token] < 0) {
    std::ranges::fill(chosen_ids, -1);
    std::ranges::fill(weights, 0.0F);
    return;
  }
  if (op.shared.input) {
    chosen_ids.back() = static_cast<int32_t>(expert_count);
    weights.back() = shared_weight(op.shared, token, scratch);
  }

  const std::span experts = chosen_ids.first(top_k);
  const auto [scores] = scratch.floats(expert_count);
  const float* logits = op.logits.data<float>() + token * expert_count;
  float total = 1;
  float fault = nan_unless_all_finite(logits, expert_count);
  const ScoreRule& rule = op.rule;
  if (rule.table) {
    const int64_t token_id = op.token_ids.data<int32_t>()[token];
    std::copy_n(rule.table.data<int32_t>() + token_id * top_k, top_k, experts.begin());
    for (const int32_t expert : experts) scores[expert] = score_of(rule.scoring, logits[expert]);
  } else if (rule.scoring != Scoring::kSoftmax) {
    const float* bias = rule.bias.data<float>();
    fault += nan_unless_all_finite(bias, expert_count);
    for (int64_t i = 0; i < expert_count; ++i)
      scores[i] = orderable(score_of(rule.scoring, logits[i]) + bias[i]);
    drop_worst_groups(rule, {scores, scores + expert_count});
    rank_best({scores, scores + expert_count}, experts);
    for (const int32_t expert : experts) scores[expert] = score_of(rule.scoring, logits[expert]);
  } else {
    std::transform(logits, logits + expert_count, scores, orderable);
    rank_best({scores, scores + expert_count}, experts);
    total = exponentiate(scores, expert_count, {.peak = scores[experts[0]]}, scores);
  }

  float chosen = kLeastRoutingTotal;
  for (const int32_t expert : experts) chosen += scores[expert];
  for (int64_t i = 0; i < top_k; ++i)
    weights[i] = scores[experts[i]] / (op.renormalize ? chosen : total) * op.scale + fault;
  if (rule.table) merge_repeats(experts, weights);
}

void count_load(const ExpertLoad& load, const ExpertGroup& group) {
  if (load.touched && group.row_count > 0) ++*load.touched.data<int64_t>();
  if (load.rows) load.rows.data<int64_t>()[group.expert] += group.row_count;
}

/// A counting sort of the (token, choice) pairs.
void group_by_expert(const Route& op) {
  const auto experts = records<const int32_t>(op.experts);
  std::vector<int32_t> cursors(op.local_count() + op.shared_count());
  const auto cursor_of = [&](int32_t expert) {
    if (expert == op.logits.size(1)) return &cursors.back();
    const int32_t local = expert - op.first_expert;
    return local >= 0 && local < op.local_count() ? &cursors[local] : nullptr;
  };
  for (const int32_t expert : experts) {
    if (int32_t* cursor = cursor_of(expert)) ++*cursor;
  }

  const auto groups = records<ExpertGroup>(op.groups);
  std::ranges::fill(groups, ExpertGroup{});
  for (int32_t expert = 0, first_row = 0, used = 0; expert < std::ssize(cursors); ++expert) {
    const ExpertGroup group{expert, first_row, std::exchange(cursors[expert], first_row)};
    if (group.row_count > 0) groups[used++] = group;
    if (expert < op.local_count()) count_load(op.load, group);
    first_row += group.row_count;
  }

  const auto choices = static_cast<int32_t>(op.experts.size(1));
  for (int32_t pair = 0; pair < std::ssize(experts); ++pair) {
    int32_t* cursor = cursor_of(experts[pair]);
    if (cursor == nullptr) {
      op.weights.data<float>()[pair] = 0;
      continue;
    }
    const int32_t row = (*cursor)++;
    op.row_tokens.data<int32_t>()[row] = pair / choices;
    op.row_pairs.data<int32_t>()[row] = pair;
  }
}

}  // namespace

void route(Workers& workers, const Route& op) {
  workers.for_rows(op.logits.size(0), op.logits.size(1) * op.experts.size(1),
                   [&](int64_t token, Scratch& scratch) { choose_experts(op, token, scratch); });
  if (op.groups) group_by_expert(op);
}

void list_groups(const ListGroups& op) {
  for (int32_t expert = 0; expert < op.counts.size(0); ++expert) {
    const ExpertGroup group{expert, op.starts.data<int32_t>()[expert], op.counts.data<int32_t>()[expert]};
    count_load(op.load, op.groups.data<ExpertGroup>()[expert] = group);
  }
}

}  // namespace shunter::cpu
