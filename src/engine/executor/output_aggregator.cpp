#include "engine/executor/output_aggregator.h"

#include <algorithm>

#include "base/check.h"

namespace shunter {
namespace {

/// Each TP rank samples for itself. If two ever differed, the answers would be wrong from there on.
void require_agreement(const RunnerOutput& first, const RunnerOutput& other, size_t each) {
  bool agree = first.sampled.size() == other.sampled.size();
  for (size_t row = 0; agree && row < first.sampled.size(); row += each) {
    const auto ours = std::span(first.sampled).subspan(row, each);
    const auto theirs = std::span(other.sampled).subspan(row, each);
    agree = ours[0].token == kMissedMasks ||
            std::ranges::equal(ours, theirs, {}, &Sampled::token, &Sampled::token);
  }
  require(agree, "rank ", other.rank, " sampled other tokens than rank ", first.rank,
          ", which holds the same requests");
}

void merge_misses(RunnerOutput& first, const RunnerOutput& other, size_t each) {
  for (size_t row = 0; row < std::min(first.sampled.size(), other.sampled.size()); row += each) {
    if (other.sampled[row].token == kMissedMasks) first.sampled[row].token = kMissedMasks;
  }
}

}  // namespace

StepResult join_outputs(std::vector<RunnerOutput> outputs, const Layout& layout, const Capacity& capacity) {
  StepResult result;
  for (const RunnerOutput& output : outputs) result.experts_touched += output.experts_touched;
  for (int rank = 0; rank < layout.ranks(); rank += layout.tensor) {
    RunnerOutput& first = outputs[rank];
    const auto others = std::span(outputs).subspan(rank + 1, layout.tensor - 1);
    for (const RunnerOutput& other : others) merge_misses(first, other, capacity.samples_each());
    for (const RunnerOutput& other : others) require_agreement(first, other, capacity.samples_each());
    result.sampled.push_back(std::move(first.sampled));
    result.prompts.push_back(std::move(first.prompts));
  }
  return result;
}

OutputAggregator::OutputAggregator(const Layout& layout, int64_t layers, int64_t experts)
    : layout_(layout),
      layers_(experts > 0 ? layers : 0),
      experts_(experts),
      queues_(layout.ranks()),
      loads_(layout.ranks()) {}

bool OutputAggregator::add(RunnerOutput output) {
  const std::scoped_lock lock(mutex_);
  if (output.load) loads_.at(output.rank) = std::move(*output.load);
  queues_.at(output.rank).push_back(std::move(output));
  if (!is_complete()) return false;
  completed_.notify_one();
  return true;
}

EngineLoad OutputAggregator::load() const {
  EngineLoad load{.expert_tokens = std::vector(layers_, std::vector<int64_t>(experts_))};
  const std::scoped_lock lock(mutex_);
  for (int rank = 0; rank < layout_.ranks(); ++rank) {
    const RankLoad& own = loads_[rank];
    load.peer_wait_seconds.push_back(own.wait_seconds);
    const Share experts = Shard{layout_, rank}.experts(experts_);
    for (int64_t i = 0; i < std::ssize(own.expert_rows); ++i) {
      const int64_t expert = experts.first + i % experts.count;
      if (expert < experts_) load.expert_tokens.at(i / experts.count)[expert] = own.expert_rows[i];
    }
  }
  return load;
}

bool OutputAggregator::is_complete() const {
  return std::ranges::none_of(queues_, &std::deque<RunnerOutput>::empty);
}

bool OutputAggregator::oldest_is_complete() const {
  const std::scoped_lock lock(mutex_);
  return is_complete();
}

std::vector<RunnerOutput> OutputAggregator::take(const ShutdownState& shutdown, Seconds timeout) {
  std::unique_lock lock(mutex_);
  // Only time spent waiting counts, so a process that was suspended blames no one.
  for (Seconds waited{0};
       !completed_.wait_for(lock, kShutdownCheckInterval, [&] { return is_complete(); });) {
    shutdown.check();
    if ((waited += kShutdownCheckInterval) < timeout) continue;
    std::string late;
    for (int rank = 0; layout_.ranks() > 1 && rank < layout_.ranks(); ++rank) {
      if (queues_[rank].empty()) late += text(late.empty() ? " on " : ", ", "rank ", rank);
    }
    throw Error(text("a step did not finish within ", timeout.count(), " s", late));
  }
  std::vector<RunnerOutput> outputs;
  for (std::deque<RunnerOutput>& queue : queues_) {
    outputs.push_back(std::move(queue.front()));
    queue.pop_front();
  }
  return outputs;
}

}  // namespace shunter
