#pragma once

#include <array>
#include <list>
#include <memory>
#include <memory_resource>
#include <set>
#include <span>
#include <tuple>
#include <unordered_map>

#include "engine/scheduler/sequence.h"

namespace shunter {

/// The sequences that have not ended. The tables of all DP ranks share one, so that an id takes one lookup.
struct SequenceDirectory {
  std::pmr::unsynchronized_pool_resource memory;
  std::pmr::unordered_map<RequestId, Sequence*> by_id{&memory};
};

/// The order of service: by priority, and then by arrival.
struct ComesFirst {
  bool operator()(const Sequence* one, const Sequence* other) const {
    return std::tie(one->priority, one->arrival) < std::tie(other->priority, other->arrival);
  }
};

/// By priority, and then by the tokens to prefill. It is for queued sequences.
struct IsShorter {
  bool operator()(const Sequence* one, const Sequence* other) const {
    return std::tuple(one->priority, one->uncached_length(), one->arrival) <
           std::tuple(other->priority, other->uncached_length(), other->arrival);
  }
};

/// Owns a scheduler's sequences, and is the only code that changes their states. The state alone decides
/// whether a sequence is queued or admitted, and whether its id finds it. A sequence's address never changes.
class SequenceTable {
 public:
  explicit SequenceTable(std::shared_ptr<SequenceDirectory> directory = std::make_shared<SequenceDirectory>())
      : directory_(std::move(directory)) {}

  /// Queues a new sequence. Throws if one that has not ended has its id.
  Sequence& add(Sequence sequence);
  /// Ends a sequence that waits for remote KV, and queues a copy of it. The original keeps the cache and the
  /// transfer.
  void restart(Sequence& sequence);
  /// Returns null if the request is unknown or has ended.
  [[nodiscard]] Sequence* find(RequestId id) const;

  /// Throws if the transition is not valid. A sequence that is queued again has its old place in the order.
  void set_state(Sequence& sequence, SequenceState state);
  void set_paused(Sequence& sequence, bool paused);
  /// Destroys a sequence. Throws unless it is queued or has ended.
  void erase(Sequence& sequence);

  // These two have the sequences that hold no cache and are not paused.
  [[nodiscard]] const std::set<Sequence*, ComesFirst>& queued() const { return queue_; }
  [[nodiscard]] const std::set<Sequence*, IsShorter>& queued_by_length() const { return queue_by_length_; }
  /// The paused sequences that are running.
  [[nodiscard]] const std::set<Sequence*, ComesFirst>& paused() const { return paused_; }
  /// The sequences that hold cache, in no particular order. Admitting or releasing one invalidates it.
  [[nodiscard]] std::span<Sequence* const> admitted() {
    scanned_ += admitted_count();
    return admitted_;
  }

  [[nodiscard]] int count(SequenceState state) const { return counts_[static_cast<size_t>(state)]; }
  [[nodiscard]] int admitted_count() const { return static_cast<int>(admitted_.size()); }
  [[nodiscard]] int guided_count() const { return guided_; }
  /// The requests that have not ended, on all DP ranks.
  [[nodiscard]] size_t live_requests() const { return directory_->by_id.size(); }
  [[nodiscard]] int size() const { return static_cast<int>(sequences_.size()); }
  /// The total length of the sequences in `queued`.
  [[nodiscard]] int64_t queued_tokens() const { return queued_tokens_; }
  /// The sequences that `admitted` has handed out so far. Tests bound the scheduler's work by it.
  [[nodiscard]] int64_t scanned() const { return scanned_; }

 private:
  Sequence& enqueue(Sequence sequence, SequenceState state);
  // These two enter a sequence in the sets and counts that its state calls for, and take it out.
  void index(Sequence& sequence);
  void unindex(Sequence& sequence);
  void remove_admitted(const Sequence& sequence);

  std::pmr::unsynchronized_pool_resource memory_;  // It keeps a DP rank's sequences on few pages of memory.
#ifdef __SANITIZE_ADDRESS__
  std::pmr::list<Sequence> sequences_;  // The pool would hide the use of a destroyed sequence.
#else
  std::pmr::list<Sequence> sequences_{&memory_};
#endif
  std::vector<Sequence*> admitted_;
  std::shared_ptr<SequenceDirectory> directory_;
  std::set<Sequence*, ComesFirst> queue_;
  std::set<Sequence*, IsShorter> queue_by_length_;
  std::set<Sequence*, ComesFirst> paused_;
  std::array<int, kSequenceStates> counts_{};
  int guided_ = 0;
  int64_t arrivals_ = 0;
  int64_t queued_tokens_ = 0;
  int64_t scanned_ = 0;
};

}  // namespace shunter
