#include "engine/scheduler/sequence_table.h"

#include <utility>

#include "base/check.h"

namespace shunter {

Sequence& SequenceTable::add(Sequence sequence) {
  sequence.arrival = arrivals_++;
  return enqueue(std::move(sequence), SequenceState::kWaiting);
}

void SequenceTable::restart(Sequence& sequence) {
  set_state(sequence, SequenceState::kAbortingRemoteKv);
  Sequence copy = sequence;
  copy.kv = {};
  copy.transfer_id = 0;
  enqueue(std::move(copy), sequence.kv.withdrawn ? SequenceState::kWaitingToRetry : SequenceState::kWaiting);
}

Sequence* SequenceTable::find(RequestId id) const {
  const auto found = by_id_->find(id);
  return found == by_id_->end() ? nullptr : found->second;
}

void SequenceTable::set_state(Sequence& sequence, SequenceState state) {
  const SequenceState old = sequence.state_;
  require(is_valid_transition(old, state), "request ", sequence.id, " cannot go from ", old, " to ", state);
  unindex(sequence);
  if (is_queued(old) != is_queued(state))
    list_for(state).splice(list_for(state).end(), list_for(old), sequence.node_);
  if (has_ended(state)) by_id_->erase(sequence.id);
  sequence.state_ = state;
  index(sequence);
}

void SequenceTable::set_paused(Sequence& sequence, bool paused) {
  unindex(sequence);
  sequence.paused = paused;
  index(sequence);
}

void SequenceTable::erase(Sequence& sequence) {
  const SequenceState state = sequence.state_;
  require(is_queued(state) || has_ended(state), "request ", sequence.id, " cannot be erased while it is ",
          state);
  if (is_queued(state)) by_id_->erase(sequence.id);
  unindex(sequence);
  list_for(state).erase(sequence.node_);
}

Sequence& SequenceTable::enqueue(Sequence sequence, SequenceState state) {
  require(!by_id_->contains(sequence.id), "two requests have the id ", sequence.id);
  const auto node = unadmitted_.insert(unadmitted_.end(), std::move(sequence));
  node->node_ = node;
  node->state_ = state;
  (*by_id_)[node->id] = &*node;
  index(*node);
  return *node;
}

void SequenceTable::index(Sequence& sequence) {
  ++counts_[static_cast<size_t>(sequence.state_)];
  if (sequence.guided) ++guided_;
  if (sequence.paused) {
    if (sequence.state_ == SequenceState::kRunning) paused_.insert(&sequence);
  } else if (is_queued(sequence.state_)) {
    queue_.insert(&sequence);
    queue_by_length_.insert(&sequence);
    queued_tokens_ += sequence.known_length();
  }
}

void SequenceTable::unindex(Sequence& sequence) {
  --counts_[static_cast<size_t>(sequence.state_)];
  if (sequence.guided) --guided_;
  if (sequence.paused) {
    if (sequence.state_ == SequenceState::kRunning) paused_.erase(&sequence);
  } else if (is_queued(sequence.state_)) {
    queue_.erase(&sequence);
    queue_by_length_.erase(&sequence);
    queued_tokens_ -= sequence.known_length();
  }
}

}  // namespace shunter
