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
  copy.restoring = false;
  copy.transfer_id = 0;
  enqueue(std::move(copy), sequence.kv.withdrawn ? SequenceState::kWaitingToRetry : SequenceState::kWaiting);
}

Sequence* SequenceTable::find(RequestId id) const {
  const auto found = directory_->by_id.find(id);
  return found == directory_->by_id.end() ? nullptr : found->second;
}

void SequenceTable::set_state(Sequence& sequence, SequenceState state) {
  const SequenceState old = sequence.state_;
  require(is_valid_transition(old, state), "request ", sequence.id, " cannot go from ", old, " to ", state);
  unindex(sequence);
  if (is_queued(state)) {
    remove_admitted(sequence);
  } else if (is_queued(old)) {
    sequence.admitted_index_ = admitted_.size();
    admitted_.push_back(&sequence);
  }
  if (has_ended(state)) directory_->by_id.erase(sequence.id);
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
  if (is_queued(state)) {
    directory_->by_id.erase(sequence.id);
  } else {
    remove_admitted(sequence);
  }
  unindex(sequence);
  sequences_.erase(sequence.node_);
}

void SequenceTable::remove_admitted(const Sequence& sequence) {
  admitted_.back()->admitted_index_ = sequence.admitted_index_;
  admitted_[sequence.admitted_index_] = admitted_.back();
  admitted_.pop_back();
}

Sequence& SequenceTable::enqueue(Sequence sequence, SequenceState state) {
  require(!directory_->by_id.contains(sequence.id), "two requests have the id ", sequence.id);
  const auto node = sequences_.insert(sequences_.end(), std::move(sequence));
  node->node_ = node;
  node->state_ = state;
  directory_->by_id[node->id] = &*node;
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
