#include "engine/scheduler/scheduler_connector.h"

#include <algorithm>

namespace shunter {

void SchedulerConnector::start_load(Sequence& sequence, Reservation into) {
  TransferCommand& load = open(sequence, std::move(into));
  load.command.reservation.transfer_id = sequence.transfer_id;
  load.tokens = sequence.text.tokens();
  load.cache_salt = sequence.text.salt();
  load.priority = sequence.priority;
  load.page_hashes = sequence.text.page_hashes();
}

void SchedulerConnector::start_save(Sequence& sequence, Reservation into) { open(sequence, std::move(into)); }

void SchedulerConnector::abort(const Sequence& sequence, std::string failure) {
  if (sequence.transfer_id == 0 && failure.empty()) return;
  commands_.push_back({.command = {.transfer_id = sequence.transfer_id, .abort = true},
                       .request = sequence.id,
                       .failure = std::move(failure)});
}

Sequence* SchedulerConnector::close(TransferId transfer_id) {
  const auto closed = open_.extract(transfer_id);
  if (!closed) return nullptr;
  closed.mapped()->transfer_id = 0;
  return closed.mapped();
}

TransferCommand& SchedulerConnector::open(Sequence& sequence, Reservation into) {
  last_id_ = std::max<TransferId>(last_id_ + 1, 1);  // Ids wrap around, and 0 means none.
  sequence.transfer_id = last_id_;
  open_[last_id_] = &sequence;
  return commands_.emplace_back(TransferCommand{
      .command = {.transfer_id = last_id_, .reservation = std::move(into)}, .request = sequence.id});
}

}  // namespace shunter
