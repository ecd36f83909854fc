#include "engine/scheduler/sequence_table.h"

#include <utility>

#include "base/check.h"

namespace shunter {

Sequence& SequenceTable::add(Sequence sequence) {
  return enqueue(std::move(sequence), SequenceState::kWaiting, queued_.end());
}

void SequenceTable::restart(Sequence& sequence) {
  set_state(sequence, SequenceState::kAbortingRemoteKv);
  Sequence copy = sequence;
  copy.kv = {};
  copy.transfer_id = 0;
  enqueue(std::move(copy), sequence.kv.withdrawn ? SequenceState::kWaitingToRetry : SequenceState::kWaiting,
          queued_.begin());
}

Sequence* SequenceTable::find(RequestId id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

void SequenceTable::set_state(Sequence& sequence, SequenceState state) {
  const SequenceState old = sequence.state_;
  require(is_valid_transition(old, state), "request ", sequence.id, " cannot go from ", old, " to ", state);
  if (is_queued(old) != is_queued(state))
    list_for(state).splice(is_queued(state) ? queued_.begin() : admitted_.end(), list_for(old),
                           sequence.node_);
  if (has_ended(state)) by_id_.erase(sequence.id);
  --count_of(old);
  ++count_of(state);
  sequence.state_ = state;
}

void SequenceTable::erase(Sequence& sequence) {
  const SequenceState state = sequence.state_;
  require(is_queued(state) || has_ended(state), "request ", sequence.id, " cannot be erased while it is ",
          state);
  if (is_queued(state)) by_id_.erase(sequence.id);
  --count_of(state);
  if (sequence.guided) --guided_;
  list_for(state).erase(sequence.node_);
}

Sequence& SequenceTable::enqueue(Sequence sequence, SequenceState state,
                                 std::list<Sequence>::iterator before) {
  require(!by_id_.contains(sequence.id), "two requests have the id ", sequence.id);
  const auto node = queued_.insert(before, std::move(sequence));
  node->node_ = node;
  node->state_ = state;
  by_id_[node->id] = &*node;
  ++count_of(state);
  if (node->guided) ++guided_;
  return *node;
}

}  // namespace shunter
