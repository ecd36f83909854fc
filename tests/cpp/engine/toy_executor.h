#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/check.h"
#include "engine/capacity.h"
#include "engine/executor.h"

namespace shunter {

/// A device whose model is a hash. A token's cache entry is the hash of the text up to it, and the next token
/// follows from every entry, so one wrong page or slot changes the output. Like a GPU at its slowest, it
/// starts a step, uploads included, only when that step is collected.
class ToyDevice {
 public:
  static constexpr int kVocabulary = 1000;

  explicit ToyDevice(const Capacity& capacity)
      : capacity_(capacity),
        cache_(static_cast<size_t>(capacity.pages) * kPageTokens),
        uploads_(capacity.sequences),
        history_(capacity.sequences) {}

  /// What the model says after `tokens`, with no cache.
  static int32_t next_token(const std::vector<int32_t>& tokens) {
    uint64_t entry = 0;
    uint64_t sum = 0;
    for (const int32_t token : tokens) {
      entry = scramble(entry + token);
      sum += entry;
    }
    return static_cast<int32_t>(sum % kVocabulary);
  }

  void launch(const StepPlan& plan) {
    require(std::ssize(queue_) < kStepsInFlight && plan.token_count <= capacity_.step_tokens,
            "too much work");
    std::vector<Row>& rows = queue_.emplace_back();
    for (const Chunk& chunk : plan.chunks) {
      const Sequence& sequence = *chunk.sequence;
      require(chunk.token_count == 1 || (chunk.token_count > 1 && std::ssize(rows) >= plan.decode_count),
              "row ", rows.size(), " has ", chunk.token_count, " tokens");
      require(chunk.length < sequence.max_length, "a step goes past max_tokens");
      if (chunk.new_slot) uploads_.at(sequence.slot) = sequence.tokens;
      rows.push_back({chunk, sequence.slot, sequence.table.pages});
    }
  }

  std::vector<Sampled> collect() {
    for (const Row& row : queue_.front()) write_cache(row);
    std::vector<Sampled> sampled;
    for (const Row& row : queue_.front()) sampled.push_back({.token = row.chunk.samples ? sample(row) : -1});
    queue_.pop_front();
    return sampled;
  }

 private:
  struct Row {
    Chunk chunk;
    int slot;
    std::vector<int32_t> pages;
  };

  uint64_t& entry_of(const Row& row, int position) {
    return cache_.at(row.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
  }

  void write_cache(const Row& row) {
    if (row.chunk.new_slot) history_[row.slot] = uploads_[row.slot];
    uint64_t entry = 0;
    for (int position = 0; position < row.chunk.length; ++position) {
      entry = scramble(entry + history_[row.slot].at(position));
      if (position >= row.chunk.length - row.chunk.token_count) entry_of(row, position) = entry;
    }
  }

  int32_t sample(const Row& row) {
    uint64_t sum = 0;
    for (int position = 0; position < row.chunk.length; ++position) sum += entry_of(row, position);
    require(std::ssize(history_[row.slot]) == row.chunk.length, "a token is sampled in the middle of a text");
    return history_[row.slot].emplace_back(sum % kVocabulary);
  }

  Capacity capacity_;
  std::vector<uint64_t> cache_;
  std::vector<std::vector<int32_t>> uploads_;
  std::vector<std::vector<int32_t>> history_;
  std::deque<std::vector<Row>> queue_;
};

/// One such device for each replica.
class ToyExecutor : public Executor {
 public:
  explicit ToyExecutor(const Capacity& capacity, int replicas = 1)
      : devices_(replicas, ToyDevice(capacity)) {}

  [[nodiscard]] int depth() const override { return kStepsInFlight; }
  void launch(std::span<const StepPlan* const> plans) override {
    for (size_t replica = 0; replica < devices_.size(); ++replica)
      devices_[replica].launch(plans[replica] != nullptr ? *plans[replica] : StepPlan{});
  }
  [[nodiscard]] bool oldest_is_done() const override { return false; }
  StepResult collect() override {
    StepResult result;
    for (ToyDevice& device : devices_) result.sampled.push_back(device.collect());
    return result;
  }

 private:
  std::vector<ToyDevice> devices_;
};

inline std::unique_ptr<Sequence> toy_sequence(RequestId id, const std::vector<int32_t>& prompt,
                                              int max_tokens) {
  return std::make_unique<Sequence>(
      Sequence{.id = id, .tokens = prompt, .max_length = static_cast<int>(prompt.size()) + max_tokens});
}

}  // namespace shunter
