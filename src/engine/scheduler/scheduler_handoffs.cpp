// What a prefiller's and a decoder's schedulers do besides planning steps.

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "engine/scheduler/scheduler.h"

namespace shunter {

void Scheduler::reorder(RequestId id) {
  for (auto& sequence : running_) {
    if (sequence->id != id || !sequence->awaited || sequence->ended) continue;
    // The old order's prefiller may still write, so a stand-in keeps the memory until that is settled.
    auto stand_in =
        std::make_unique<Sequence>(Sequence{.id = id,
                                            .slot = sequence->slot,
                                            .table = std::exchange(sequence->table, {}),
                                            .transfer_id = std::exchange(sequence->transfer_id, 0),
                                            .awaited = std::exchange(sequence->awaited, {})});
    waiting_.push_front(std::exchange(sequence, std::move(stand_in)));
    end(*sequence);
  }
  retire_ended();
}

void Scheduler::finish_transfer(TransferId transfer_id, bool complete) {
  std::erase_if(waiting_, [&](const auto& sequence) { return sequence->transfer_id == transfer_id; });
  for (const auto& sequence : running_) {
    if (sequence->transfer_id != transfer_id) continue;
    sequence->transfer_id = 0;
    if (sequence->reservation) sequence->ended = true;
    // Otherwise a decoder's sequence goes on waiting, for a new order or its deadline.
    if (complete) sequence->awaited.reset();
  }
  retire_ended();
}

void Scheduler::open_handoff(Sequence& sequence, Reservation reservation) {
  last_transfer_id_ = std::max<TransferId>(last_transfer_id_ + 1, 1);
  sequence.transfer_id = last_transfer_id_;
  TransferCommand& transfer_command = transfer_commands_.emplace_back(TransferCommand{
      {.transfer_id = sequence.transfer_id, .reservation = std::move(reservation)}, sequence.id});
  if (capacity_.role != EngineRole::kDecode) return;
  transfer_command.command.reservation.transfer_id = sequence.transfer_id;
  transfer_command.tokens = sequence.tokens;
  transfer_command.cache_salt = sequence.cache_salt;
}

void Scheduler::end(Sequence& sequence) {
  if (!std::exchange(sequence.ended, true) && sequence.transfer_id != 0)
    transfer_commands_.push_back({{.transfer_id = sequence.transfer_id, .abort = true}, sequence.id});
}

void Scheduler::order_prefills() {
  for (const auto& sequence : running_) {
    if (sequence->ended || !sequence->awaited || !sequence->awaited->passed()) continue;
    end(*sequence);
    transfer_commands_.push_back({.command = {.abort = true},
                                  .request = sequence->id,
                                  .failure = text("no prefiller sent the prompt's KV cache within ",
                                                  capacity_.prefill_timeout.count(), " s")});
  }
  retire_ended();

  while (admit_next()) {
    Sequence& sequence = *running_.back();
    if (sequence.wants_logits()) continue;  // Its whole prompt runs here, in the room that steps have left.
    // Its last token runs here as a step of decoding, with made-up drafts. So sampling never leaves the
    // decoder, and every step can replay a graph.
    const int length = sequence.known_length() - 1;
    const int cached = std::exchange(sequence.scheduled, length);
    sequence.has_sampled = true;
    if (length == 0 || (cached == length && !capacity_.recurrent)) continue;
    const auto pages = sequence.table.pages.begin();
    sequence.awaited.emplace(capacity_.prefill_timeout);
    open_handoff(sequence, {.slot = sequence.slot,
                            .first_page = cached / kPageTokens,
                            .pages = {pages + cached / kPageTokens, pages + ceil_div(length, kPageTokens)}});
  }
}

}  // namespace shunter
