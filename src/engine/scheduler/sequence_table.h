#pragma once

#include <array>
#include <list>
#include <unordered_map>

#include "engine/scheduler/sequence.h"

namespace shunter {

/// Owns a scheduler's sequences, and is the only code that changes their states. The state alone decides
/// whether a sequence is queued or admitted, and whether its id finds it. A sequence's address never changes.
class SequenceTable {
 public:
  /// Queues a new sequence last. Throws if one that has not ended has its id.
  Sequence& add(Sequence sequence);
  /// Ends a sequence that waits for remote KV, and queues a copy of it first. The original keeps the cache
  /// and the transfer.
  void restart(Sequence& sequence);
  /// Returns null if the request is unknown or has ended.
  [[nodiscard]] Sequence* find(RequestId id) const;

  /// Throws if the transition is not valid. A sequence that is admitted goes last among the admitted ones,
  /// and one that is queued again goes first in the queue.
  void set_state(Sequence& sequence, SequenceState state);
  /// Destroys a sequence. Throws unless it is queued or has ended.
  void erase(Sequence& sequence);

  // Callers may change the sequences in these lists, but not the lists.
  /// The sequences that hold no cache, from the next to be admitted.
  [[nodiscard]] std::list<Sequence>& queued() { return queued_; }
  [[nodiscard]] const std::list<Sequence>& queued() const { return queued_; }
  /// The sequences that hold cache, in order of admission.
  [[nodiscard]] std::list<Sequence>& admitted() { return admitted_; }
  [[nodiscard]] const std::list<Sequence>& admitted() const { return admitted_; }
  [[nodiscard]] int count(SequenceState state) const { return counts_[static_cast<size_t>(state)]; }
  [[nodiscard]] bool has_guided() const { return guided_ > 0; }
  [[nodiscard]] int size() const { return static_cast<int>(queued_.size() + admitted_.size()); }

 private:
  Sequence& enqueue(Sequence sequence, SequenceState state, std::list<Sequence>::iterator before);
  std::list<Sequence>& list_for(SequenceState state) { return is_queued(state) ? queued_ : admitted_; }
  int& count_of(SequenceState state) { return counts_[static_cast<size_t>(state)]; }

  std::list<Sequence> queued_;
  std::list<Sequence> admitted_;
  std::unordered_map<RequestId, Sequence*> by_id_;
  std::array<int, kSequenceStates> counts_{};
  int guided_ = 0;
};

}  // namespace shunter
