// What a prefiller's and a decoder's schedulers do besides planning steps.

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "engine/scheduler.h"

namespace shunter {

void Scheduler::reorder(RequestId id) {
  for (auto& sequence : running_) {
    if (sequence->id != id || !sequence->awaited || sequence->ended) continue;
    // The old order's prefiller may still write, so a stand-in keeps the memory until that is settled.
    auto stand_in = std::make_unique<Sequence>(Sequence{.id = id,
                                                        .slot = sequence->slot,
                                                        .table = std::exchange(sequence->table, {}),
                                                        .ticket = std::exchange(sequence->ticket, 0),
                                                        .awaited = std::exchange(sequence->awaited, {})});
    waiting_.push_front(std::exchange(sequence, std::move(stand_in)));
    end(*sequence);
  }
  retire_ended();
}

void Scheduler::settle(Ticket ticket, bool complete) {
  std::erase_if(waiting_, [&](const auto& sequence) { return sequence->ticket == ticket; });
  for (const auto& sequence : running_) {
    if (sequence->ticket != ticket) continue;
    sequence->ticket = 0;
    if (sequence->reservation) sequence->ended = true;
    // Otherwise a decoder's sequence goes on waiting, for a new order or its deadline.
    if (complete) sequence->awaited.reset();
  }
  retire_ended();
}

void Scheduler::open_handoff(Sequence& sequence, Reservation reservation) {
  last_ticket_ = std::max<Ticket>(last_ticket_ + 1, 1);
  sequence.ticket = last_ticket_;
  Errand& errand = errands_.emplace_back(
      Errand{{.ticket = sequence.ticket, .reservation = std::move(reservation)}, sequence.id});
  if (capacity_.role != EngineRole::kDecode) return;
  errand.command.reservation.ticket = sequence.ticket;
  errand.tokens = sequence.tokens;
  errand.cache_salt = sequence.cache_salt;
}

void Scheduler::end(Sequence& sequence) {
  if (!std::exchange(sequence.ended, true) && sequence.ticket != 0)
    errands_.push_back({{.ticket = sequence.ticket, .abandon = true}, sequence.id});
}

void Scheduler::order_prefills() {
  for (const auto& sequence : running_) {
    if (sequence->ended || !sequence->awaited || !sequence->awaited->passed()) continue;
    end(*sequence);
    errands_.push_back({.command = {.abandon = true},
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
