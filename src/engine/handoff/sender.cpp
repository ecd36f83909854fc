#include "engine/handoff/sender.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace shunter {
namespace {

/// For each hand-off. A write's deadline runs from its posting, and only the unposted can be called off.
constexpr int kWritesInFlight = 8;

}  // namespace

Sender::Sender(Setup setup, Ending& ending)
    : setup_(std::move(setup)), engine_(setup_.transfer, std::move(setup_.hardware)) {
  source_ = engine_.register_memory(setup_.cache.data, setup_.cache.bytes);
  flag_ = engine_.make_flag();
  engine_.watch(flag_, [this](uint32_t /*before*/, uint32_t now) { update([&] { queue_layers(now); }); });
  engine_.on_message([this](const transfer::Message& message) { update([&] { take_verdict(message); }); });
  patrol_.emplace(setup_.transfer.name, engine_, ending, [this] { update([&] { fail_overdue_claims(); }); });
}

const Sender::Target* Sender::DispatchBuffer::awaited_target() const {
  const auto found = std::ranges::find_if(targets, [](const Target& target) { return !target.cache; });
  return found == targets.end() ? nullptr : &*found;
}

void Sender::update(const std::function<void()>& change) {
  std::vector<HandoffReport> reports;
  {
    const std::scoped_lock lock(mutex_);
    change();
    reports.swap(reports_);
  }
  for (HandoffReport& report : reports) setup_.listener(std::move(report));
}

void Sender::obey(const HandoffCommand& command) {
  update([&] {
    if (!command.abandon) open(command.ticket, command.reservation);
    const auto found = parcels_.find(command.ticket);
    if (found == parcels_.end()) return;
    found->second.abandoned = command.abandon;
    advance(command.ticket);
  });
}

void Sender::open(Ticket ticket, const Reservation& reservation) {
  DispatchBuffer& buffer = parcels_[ticket];
  buffer.reservation = reservation;
  try {
    require(reservation.placements.size() == setup_.cache.parts.size(),
            "the order is for another kind of cache");
    for (const transfer::Bytes& address : reservation.addresses)
      buffer.targets.push_back({engine_.connect(address)});
  } catch (const Error& error) {
    buffer.failure = error.what();
  }
}

void Sender::claim(Ticket ticket) {
  const auto found = parcels_.find(ticket);
  if (found == parcels_.end() || found->second.verdicts_due) return;
  DispatchBuffer& buffer = found->second;
  buffer.verdicts_due.emplace(setup_.transfer.timeout);
  const Shard& shard = setup_.cache.shard;
  const transfer::Bytes note = encode(Claim{.ticket = buffer.reservation.ticket,
                                            .buffer = ticket,
                                            .sender = shard.rank % shard.layout.tensor,
                                            .senders = shard.layout.tensor});
  try {
    for (const Target& target : buffer.targets) {
      engine_.send(target.peer, note, [this, ticket](const transfer::Status& status) {
        if (!status.ok()) update([&] { fail(ticket, status.message); });
      });
    }
  } catch (const Error& error) {
    fail(ticket, error.what());
  }
}

void Sender::take_verdict(const transfer::Message& message) {
  const auto [claim, descriptor] = decode_verdict(message.bytes);
  if (descriptor.empty()) return take_refusal(message.from, claim);
  const auto found = parcels_.find(claim.buffer);
  if (found == parcels_.end()) {
    // It ended while this was on its way, so it wrote nothing.
    engine_.send(message.from, encode(Receipt{.ticket = claim.ticket}));
    return;
  }
  std::vector<Target>& targets = found->second.targets;
  const auto target = std::ranges::find(targets, message.from, &Target::peer);
  if (target == targets.end()) return;
  try {
    target->cache = engine_.import_region(descriptor);
  } catch (const Error& error) {
    return fail(claim.buffer, error.what());
  }
  advance(claim.buffer);
}

void Sender::take_refusal(transfer::Peer decoder, const Claim& claim) {
  const transfer::PeerStatus status = engine_.peer_status(decoder);
  const bool had_ended = !parcels_.contains(claim.buffer);
  fail(claim.buffer, status.name + " has withdrawn the order, or it is filled already");
  // A decoder that waits for this answer asks again until it comes.
  if (had_ended && status.held_pieces == 0) engine_.send(decoder, encode(Stopped{claim}));
}

void Sender::fail_overdue_claims() {
  for (auto next = parcels_.begin(); next != parcels_.end();) {
    const auto& [ticket, buffer] = *next++;  // Failing erases it.
    const Target* silent = buffer.awaited_target();
    if (silent == nullptr || !buffer.verdicts_due || !buffer.verdicts_due->passed()) continue;
    fail(ticket, text(engine_.peer_status(silent->peer).name, " did not answer a claim within ",
                      setup_.transfer.timeout.count(), " s"));
  }
}

void Sender::fail(Ticket ticket, const std::string& cause) {
  const auto found = parcels_.find(ticket);
  if (found == parcels_.end() || !found->second.failure.empty()) return;
  found->second.failure = cause;
  advance(ticket);
}

std::function<void(int64_t)> Sender::begin_step(const std::vector<Shipment>& shipments, Stream& stream) {
  const uint32_t start = next_start_;
  update([&] {
    flights_.push_back({shipments, start});
    for (const Shipment& shipment : shipments) claim(shipment.ticket);
  });
  if (shipments.empty()) return nullptr;
  next_start_ += static_cast<uint32_t>(setup_.cache.layers);
  return [&stream, word = flag_.device, start](int64_t layer) {
    stream.signal(word, start + static_cast<uint32_t>(layer) + 1);
  };
}

void Sender::end_step(const std::function<bool(size_t)>& finite) {
  update([&] {
    queue_layers(flag_.load());
    for (size_t index = 0; index < flights_.front().shipments.size(); ++index) {
      const Shipment& shipment = flights_.front().shipments[index];
      const auto found = parcels_.find(shipment.ticket);
      if (found == parcels_.end()) continue;
      found->second.finite = found->second.finite && finite(index);
      if (shipment.final_length == 0 || !found->second.finite) continue;
      require(flights_.front().layers_queued == setup_.cache.layers, "a step ended with layers unsignalled");
      found->second.computed = true;
      found->second.timeline.prefilled = found->second.age();
      advance(shipment.ticket);
    }
    flights_.pop_front();
  });
}

void Sender::queue_layers(uint32_t flag) {
  for (Flight& flight : flights_) {
    const int64_t cached = std::min<int64_t>(static_cast<int32_t>(flag - flight.start), setup_.cache.layers);
    for (; flight.layers_queued < cached; ++flight.layers_queued) {
      for (const Shipment& shipment : flight.shipments) {
        const auto found = parcels_.find(shipment.ticket);
        if (found == parcels_.end()) continue;
        DispatchBuffer& buffer = found->second;
        std::vector<LayerTransfer>& rows = buffer.timeline.layers;
        LayerTransfer row{.layer = flight.layers_queued, .computed = buffer.age()};
        for (Cut& cut : cut_layer(setup_.cache, row.layer, shipment, buffer.reservation)) {
          row.bytes += std::ssize(cut.from.indices) * cut.page_bytes;
          buffer.queued.emplace_back(std::move(cut), rows.size());
        }
        if (row.bytes > 0) rows.push_back(row);
        advance(shipment.ticket);
      }
    }
  }
}

void Sender::advance(Ticket ticket) {
  DispatchBuffer& buffer = parcels_.at(ticket);
  const bool granted = buffer.awaited_target() == nullptr;
  if (!granted && !buffer.is_stopped()) return;
  try {
    if (buffer.is_stopped()) buffer.queued.clear();
    post_writes(ticket, buffer);
    if (buffer.operations > 0) return;
    // After a failed write bytes may still land, so the decoder must get no word that all is quiet.
    if ((buffer.failure.empty() || !granted) && !buffer.receipts_sent) {
      if (!buffer.computed && !buffer.is_stopped()) return;
      send_receipts(ticket, buffer);
    }
  } catch (const Error& error) {
    buffer.failure = error.what();
  }
  if (buffer.operations > 0) return;
  buffer.timeline.confirmed = buffer.age();
  reports_.push_back(
      {.rank = setup_.cache.shard.rank,
       .ticket = ticket,
       .settled = true,
       .failure = buffer.failure.empty() && buffer.abandoned ? "it was cancelled" : buffer.failure,
       .timeline = std::move(buffer.timeline)});
  parcels_.erase(ticket);
}

void Sender::post_writes(Ticket ticket, DispatchBuffer& buffer) {
  for (; !buffer.queued.empty() && buffer.operations < kWritesInFlight; buffer.queued.pop_front()) {
    const auto& [cut, row] = buffer.queued.front();
    engine_.write_pages({.from = source_,
                         .from_pages = cut.from.pages(),
                         .to = *buffer.targets[cut.target].cache,
                         .to_pages = cut.to.pages(),
                         .page_bytes = cut.page_bytes,
                         .immediate = buffer.reservation.ticket},
                        when_done(ticket, row));
    ++buffer.operations;
    ++buffer.targets[cut.target].writes;
  }
}

void Sender::send_receipts(Ticket ticket, DispatchBuffer& buffer) {
  buffer.receipts_sent = true;
  const bool complete = !buffer.is_stopped();
  for (const Target& target : buffer.targets) {
    if (!target.cache) continue;
    const Receipt receipt{
        .ticket = buffer.reservation.ticket, .writes = target.writes, .complete = complete ? 1 : 0};
    // The usual reason to abandon a hand-off is that its decoder has gone, so that answer is not waited for.
    engine_.send(target.peer, encode(receipt), complete ? when_done(ticket, std::nullopt) : nullptr);
    if (complete) ++buffer.operations;
  }
}

transfer::Callback Sender::when_done(Ticket ticket, std::optional<size_t> timeline_row) {
  return [this, ticket, timeline_row](const transfer::Status& status) {
    update([&] {
      DispatchBuffer& buffer = parcels_.at(ticket);
      --buffer.operations;
      if (!status.ok() && buffer.failure.empty()) buffer.failure = status.message;
      if (timeline_row) buffer.timeline.layers[*timeline_row].landed = buffer.age();
      advance(ticket);
    });
  };
}

}  // namespace shunter
