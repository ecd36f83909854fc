#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

#include "base/check.h"
#include "engine/common/capacity.h"
#include "engine/executor/executor.h"

namespace shunter {

/// A device whose model is a hash. A token's cache entry is the hash of the text up to it, and the next token
/// follows from every entry, so one wrong page or slot changes the output. Recurrent state and the drafting
/// layer's cache are such hashes too, and are checked where they are read. Like a GPU at its slowest, it
/// starts a step, uploads included, only when that step is collected.
///
/// A chunk that holds `kPoison` reports NaN, and spoils all that it writes. One that reads spoilt cache or
/// state does not notice, as with an FP8 cache: it spoils its own in turn, and its log-probabilities are -1.
class ToyDevice {
 public:
  static constexpr int kVocabulary = 1000;
  static constexpr int32_t kPoison = 2 * kVocabulary;  // No sample and no draft is this.

  explicit ToyDevice(const Capacity& capacity)
      : capacity_(capacity),
        cache_(static_cast<size_t>(capacity.pages) * kPageTokens),
        states_(capacity.sequences + capacity.snapshots),
        spoilt_states_(states_.size()),
        uploads_(capacity.sequences),
        masks_(capacity.sequences),
        history_(capacity.sequences),
        has_drafts_(capacity.sequences) {}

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
      const bool decodes = std::ssize(rows) < plan.decode_count;
      const int drafts = decodes ? plan.decode_width - 1 : 0;
      require(!decodes || chunk.token_count == plan.decode_width, "row ", rows.size(), " has ",
              chunk.token_count, " tokens");
      require(chunk.length - drafts < sequence.max_length, "a step starts past max_tokens");
      if (chunk.new_slot) {
        std::vector<int32_t>& upload = uploads_.at(sequence.kv.slot) = sequence.text.tokens();
        upload.resize(upload.size() + (decodes ? capacity_.drafts : 0), sequence.text.tokens().back());
      }
      const auto pages = std::span(sequence.kv.pages);
      require(chunk.page_count <= std::ssize(pages), "a step reaches past its pages");
      require((chunk.mask_ticket != 0) == (sequence.guided && chunk.samples), "a sample lacks its mask");
      rows.push_back({chunk,
                      sequence.kv.slot,
                      decodes,
                      drafts,
                      plan.decode_width > 1,
                      {pages.begin(), pages.begin() + chunk.page_count}});
    }
    for (const SlotMasks& row : plan.masks) send(row);
  }

  /// A row samples a wrong token unless its masks come before its step is collected.
  void send(const SlotMasks& row) { masks_.at(row.slot) = row; }

  std::vector<Sampled> collect() {
    std::vector<Row>& rows = queue_.front();
    for (Row& row : rows) resume(row);
    // Snapshots are written first, so that reading one in the step that writes it goes wrong.
    for (const Row& row : rows) {
      for (const SnapshotTarget& to : row.chunk.snapshots.to) {
        if (to.row != 0 && !row.decodes) states_.at(to.row) = 0;
      }
    }
    for (const Row& row : rows) check_state(row);
    for (const Row& row : rows) check_earlier_tokens(row);
    for (const Row& row : rows) write_cache(row);
    std::vector<Sampled> sampled(rows.size() * capacity_.samples_each(), {.token = -1});
    for (size_t i = 0; i < rows.size(); ++i) sampled[i * capacity_.samples_each()].logprob = spoil(rows[i]);
    for (size_t i = 0; i < rows.size(); ++i) sample(rows[i], &sampled[i * capacity_.samples_each()]);
    for (size_t i = 0; i < rows.size(); ++i) draft(rows[i], &sampled[i * capacity_.samples_each()]);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i].misses_masks()) sampled[i * capacity_.samples_each()].token = kMissedMasks;
    }
    queue_.pop_front();
    return sampled;
  }

 private:
  friend class ToyHost;

  struct Row {
    Chunk chunk;
    int slot;
    bool decodes;
    int drafts;
    bool is_in_wide_step;
    std::vector<int32_t> pages;
    TokenMasks masks;  // Each mask is one word, which must be the token that the model says there.

    [[nodiscard]] int start() const { return chunk.length - chunk.token_count; }
    [[nodiscard]] bool misses_masks() const { return chunk.mask_ticket != 0 && masks.empty(); }
  };
  struct Entry {
    uint64_t hash = 0;
    int32_t next_token = -1;  // The MTP layer caches this.
    bool spoilt = false;
  };

  Entry& entry_of(const Row& row, int position) {
    return cache_.at(row.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
  }

  [[nodiscard]] uint64_t hash_of(const Row& row, int length) const {
    uint64_t hash = 0;
    for (int position = 0; position < length; ++position)
      hash = scramble(hash + history_[row.slot].at(position));
    return hash;
  }

  void resume(Row& row) {
    if (const SlotMasks& sent = masks_[row.slot]; sent.masks && sent.ticket == row.chunk.mask_ticket)
      row.masks = *sent.masks;
    std::vector<int32_t>& history = history_[row.slot];
    if (row.chunk.new_slot) {
      history = uploads_[row.slot];
      has_drafts_[row.slot] = false;
    }
    if (!row.decodes || capacity_.drafts == 0) return;
    history.resize(history.size() - capacity_.drafts + row.drafts);
    row.chunk.length = static_cast<int>(history.size());
  }

  /// Writes the snapshots that the row has passed, with the tokens that were right.
  void keep_snapshots(const Row& row) {
    for (const SnapshotTarget& to : row.chunk.snapshots.to) {
      // Only with drafts does the device look at a decoding row's length.
      const bool has_passed = to.length > row.start() && to.length <= row.chunk.length;
      if (to.row == 0 || (row.decodes && capacity_.drafts > 0 && !has_passed)) continue;
      states_.at(to.row) = hash_of(row, has_passed ? to.length : 0);
      spoilt_states_[to.row] = spoilt_states_[row.slot];
    }
  }

  void check_state(const Row& row) const {
    const int from = row.chunk.snapshots.from_row != 0 ? row.chunk.snapshots.from_row : row.slot;
    require(!capacity_.recurrent || row.start() == 0 || states_.at(from) == hash_of(row, row.start()),
            "a span goes on from the wrong state");
  }

  /// Decode attention may read earlier tokens before the step has written anything.
  void check_earlier_tokens(const Row& row) {
    if (!row.decodes || row.start() == 0) return;
    require(entry_of(row, row.start() - 1).hash == hash_of(row, row.start()),
            "a decoding span follows a token that is not cached yet");
  }

  void write_cache(const Row& row) {
    uint64_t hash = hash_of(row, row.start());
    for (int position = row.start(); position < row.chunk.length; ++position) {
      entry_of(row, position).hash = hash = scramble(hash + history_[row.slot].at(position));
    }
  }

  /// Returns the row's log-probability.
  float spoil(const Row& row) {
    const Snapshots& snapshots = row.chunk.snapshots;
    const auto own = std::span(history_[row.slot]).subspan(row.start(), row.chunk.token_count);
    const bool poisoned = std::ranges::count(own, kPoison) > 0;
    bool spoilt = poisoned || (capacity_.recurrent && row.start() > 0 &&
                               spoilt_states_[snapshots.from_row != 0 ? snapshots.from_row : row.slot]);
    for (int position = 0; position < row.start(); ++position)
      spoilt = spoilt || entry_of(row, position).spoilt;
    for (int position = row.start(); position < row.chunk.length; ++position)
      entry_of(row, position).spoilt = spoilt;
    spoilt_states_[row.slot] = spoilt;
    return poisoned ? NAN : spoilt ? -1 : 0;
  }

  /// Leaves the chunk's length at the tokens that were right.
  void sample(Row& row, Sampled* out) {
    std::vector<int32_t>& history = history_[row.slot];
    int& length = row.chunk.length;
    if (row.chunk.samples) {
      require(std::ssize(history) == length, "a token is sampled in the middle of a text");
      length -= row.drafts;
      uint64_t sum = 0;
      for (int position = 0; position < length; ++position) sum += entry_of(row, position).hash;
      for (size_t place = 0;; ++length, ++place) {
        require(row.masks.empty() || row.masks[place] == sum % kVocabulary, "a mask is for another text");
        if (length == std::ssize(history) || !has_drafts_[row.slot] || place + 1 == row.masks.size()) break;
        if (history[length] != static_cast<int32_t>(sum % kVocabulary)) break;
        (out++)->token = history[length];
        sum += entry_of(row, length).hash;
        ++row.chunk.token_count;
      }
      row.chunk.token_count -= row.drafts;
      history.resize(length);
      out->token = history.emplace_back((sum + (row.misses_masks() ? 1 : 0)) % kVocabulary);
    }
    states_[row.slot] = hash_of(row, length);
    keep_snapshots(row);
    for (int position = row.start(); position < length; ++position)
      entry_of(row, position).next_token = history[position + 1];
  }

  /// Two drafts in three are right. An n-gram matches three times in four.
  void draft(const Row& row, Sampled* out) {
    if (capacity_.drafts == 0 || !row.chunk.samples) return;
    std::vector<int32_t>& history = history_[row.slot];
    for (int position = 0; capacity_.has_mtp() && position < row.chunk.length; ++position)
      require(entry_of(row, position).next_token == history[position + 1],
              "a draft reads another text's cache");
    has_drafts_[row.slot] = capacity_.has_mtp() ? row.is_in_wide_step : history.back() % 4 != 0;
    if (!has_drafts_[row.slot]) return history.resize(history.size() + capacity_.drafts, history.back());
    for (int draft = 0; draft < capacity_.drafts; ++draft) {
      if (draft > 0) entry_of(row, row.chunk.length + draft - 1).next_token = history.back();
      const int32_t right = next_token(history);
      out[capacity_.decode_width() + draft].token = history.emplace_back(right % 3 == 0 ? right + 1 : right);
    }
  }

  Capacity capacity_;
  std::vector<Entry> cache_;
  std::vector<uint64_t> states_;
  std::vector<bool> spoilt_states_;
  std::vector<std::vector<int32_t>> uploads_;
  std::vector<SlotMasks> masks_;
  std::vector<std::vector<int32_t>> history_;  // Each slot's tokens end with its drafts.
  std::vector<bool> has_drafts_;               // Otherwise those only fill their places.
  std::deque<std::vector<Row>> queue_;
};

/// Runs one ToyDevice for each DP rank.
class ToyExecutor : public Executor {
 public:
  explicit ToyExecutor(const Capacity& capacity, int dp_size = 1) : devices_(dp_size, ToyDevice(capacity)) {}

  [[nodiscard]] int depth() const override { return kStepsInFlight; }
  void launch(std::span<const StepPlan* const> plans) override {
    for (size_t dp_rank = 0; dp_rank < devices_.size(); ++dp_rank)
      devices_[dp_rank].launch(plans[dp_rank] != nullptr ? *plans[dp_rank] : StepPlan{});
  }
  void send_masks(std::vector<LateMasks> masks) override {
    for (const LateMasks& late : masks) devices_.at(late.dp_rank).send(late.row);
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

/// The masks for the token after `tokens`, and after each of `drafts`.
inline SharedMasks toy_masks(std::vector<int32_t> tokens, const std::vector<int32_t>& drafts = {}) {
  TokenMasks masks(1, ToyDevice::next_token(tokens));
  for (const int32_t draft : drafts) {
    tokens.push_back(draft);
    masks.push_back(ToyDevice::next_token(tokens));
  }
  return std::make_shared<const TokenMasks>(masks);
}

inline Sequence toy_sequence(RequestId id, const std::vector<int32_t>& prompt, int max_tokens) {
  Sequence sequence{HashedTokens(prompt)};
  sequence.id = id;
  sequence.sampling.prompt_length = sequence.known_length();
  sequence.max_length = sequence.known_length() + max_tokens;
  return sequence;
}

}  // namespace shunter
