#include "engine/handoff/receiver.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace shunter {
namespace {

/// For the prefiller of an abandoned hand-off to finish its step and its writes.
constexpr Seconds kGrace{1};
/// For prefillers to give up a registration. One that takes longer is dropped, and fails its other hand-offs.
constexpr Seconds kRevokingTime{3};
/// Between attempts to register, each of which holds up the polling thread.
constexpr Seconds kRegistrationPause{1};
/// Between questions to a sender that cannot be cut off.
constexpr Seconds kRecallPause{0.5};
/// A healthy sender stops well within this time of a hand-off's being abandoned, so that is not logged.
constexpr Seconds kUnremarkableHold{3};

}  // namespace

Receiver::Receiver(Setup setup, Ending& ending)
    : setup_(std::move(setup)), engine_(setup_.transfer, std::move(setup_.hardware)) {
  region_ = engine_.register_memory(setup_.cache.data, setup_.cache.bytes);
  engine_.on_message([this](const transfer::Message& message) { take_note(message); });
  patrol_.emplace(setup_.transfer.name, engine_, ending, [this] { sweep(); });
}

Receiver::~Receiver() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
}

void Receiver::obey(const HandoffCommand& command) {
  std::unique_lock lock(mutex_);
  if (command.abandon) {
    const auto found = deliveries_.find(command.ticket);
    if (found == deliveries_.end()) return;
    found->second.grace.emplace(kGrace);
    return count_writes_if_quiet(command.ticket, found->second);
  }
  deliveries_[command.ticket].pages = command.reservation.pages.size();
  lock.unlock();
  setup_.listener({.rank = setup_.cache.shard.rank,
                   .ticket = command.ticket,
                   .address = engine_.address(),
                   .placements = setup_.cache.placements(),
                   .settings = settings()});
}

void Receiver::take_note(const transfer::Message& message) {
  const Note note = decode_note(message.bytes);
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  if (const Claim* claim = std::get_if<Claim>(&note)) {
    engine_.send(message.from, encode(judge(message.from, *claim)));
  } else if (const Receipt* receipt = std::get_if<Receipt>(&note)) {
    take_receipt(message.from, *receipt);
  } else {
    const Claim& ended = std::get<Stopped>(note).claim;
    Grant* grant = find_grant(ended.ticket, message.from);
    // A sender that fills one order twice also answers the refusal of its second claim.
    if (grant != nullptr && grant->claim.buffer == ended.buffer) grant->stopped = true;
  }
}

Receiver::Grant* Receiver::find_grant(Ticket ticket, transfer::Peer sender) {
  const auto found = deliveries_.find(ticket);
  if (found == deliveries_.end() || !found->second.grants.contains(sender)) return nullptr;
  return &found->second.grants.at(sender);
}

Verdict Receiver::judge(transfer::Peer sender, const Claim& claim) {
  const auto found = deliveries_.find(claim.ticket);
  if (found == deliveries_.end() || found->second.grace) return {claim};
  Delivery& delivery = found->second;
  if (delivery.granted.empty()) {
    delivery.region = region_;
    delivery.senders = claim.senders;
  }
  // Prefillers of one layout cut the cache alike, so it does no harm if their ranks share the grants.
  if (claim.senders != delivery.senders || !delivery.granted.insert(claim.sender).second) return {claim};
  delivery.grants[sender] = {claim};
  delivery.revocable = delivery.revocable && engine_.can_revoke(delivery.region, sender);
  return {claim, delivery.region.descriptor()};
}

void Receiver::take_receipt(transfer::Peer sender, const Receipt& receipt) {
  if (Grant* grant = find_grant(receipt.ticket, sender)) grant->stopped = true;
  const auto found = deliveries_.find(receipt.ticket);
  if (found == deliveries_.end()) return;
  Delivery& delivery = found->second;
  ++delivery.receipts;
  delivery.writes += receipt.writes;
  delivery.complete = delivery.complete && receipt.complete != 0;
  count_writes_if_quiet(receipt.ticket, delivery);
}

void Receiver::count_writes_if_quiet(Ticket ticket, Delivery& delivery) {
  const int64_t due = delivery.grace ? std::ssize(delivery.granted) : delivery.senders;
  if (delivery.receipts != due || std::exchange(delivery.counting, true)) return;
  // Should this fail, the delivery stays open until it is abandoned and swept.
  engine_.expect(
      {.immediate = ticket, .count = delivery.writes},
      [this, ticket, complete = delivery.complete && !delivery.grace](const transfer::Status& status) {
        if (status.ok()) settle(ticket, complete ? "" : "it was abandoned");
      });
}

void Receiver::settle(Ticket ticket, const std::string& failure) {
  {
    const std::scoped_lock lock(mutex_);
    const auto ended = deliveries_.extract(ticket);
    if (!ended) return;
    if (ended.mapped().logged)
      log_warning(setup_.transfer.name, " frees the memory of hand-off ", ticket,
                  ": its prefiller has stopped");
  }
  setup_.listener({.rank = setup_.cache.shard.rank, .ticket = ticket, .settled = true, .failure = failure});
}

void Receiver::sweep() {
  await_senders_that_cannot_be_cut_off();
  if (!old_region_ && has_lost_delivery()) register_anew();
  if (old_region_) close_old_region_if_unwanted();
}

void Receiver::await_senders_that_cannot_be_cut_off() {
  const std::scoped_lock lock(mutex_);
  for (auto& [ticket, delivery] : deliveries_) {
    if (delivery.revocable || !delivery.is_lost()) continue;
    bool all_stopped = true;
    for (auto& [sender, grant] : delivery.grants) {
      grant.stopped = grant.stopped || engine_.has_stopped(sender);
      if (grant.stopped) continue;
      all_stopped = false;
      recall(sender, grant);
      log_held(ticket, delivery, sender);
    }
    if (!all_stopped) continue;
    // Even a wait for nothing flushes the NICs' writes into GPU memory.
    engine_.expect({.count = 0}, [this, ticket = ticket](const transfer::Status& status) {
      if (!status.ok()) return;
      engine_.reset_counter(ticket);
      settle(ticket, "it was abandoned");
    });
  }
}

void Receiver::recall(transfer::Peer sender, Grant& grant) {
  if (grant.recalling || (grant.next_recall && !grant.next_recall->passed())) return;
  grant.next_recall.emplace(kRecallPause);
  try {
    // A sender that was silent for long has been dropped, and may have resumed since.
    engine_.connect(engine_.peer_status(sender).address);
    engine_.send(sender, encode(Verdict{grant.claim}),
                 [this, sender, ticket = grant.claim.ticket](const transfer::Status& /*status*/) {
                   const std::scoped_lock lock(mutex_);
                   if (Grant* asked = find_grant(ticket, sender)) asked->recalling = false;
                 });
    grant.recalling = true;
  } catch (const Error&) {  // It cannot be reached now, and is asked again after the pause.
  }
}

void Receiver::log_held(Ticket ticket, Delivery& delivery, transfer::Peer sender) {
  const Seconds held = kGrace - delivery.grace.value().left();
  if (held < kUnremarkableHold || std::exchange(delivery.logged, true)) return;
  log_warning(setup_.transfer.name, " holds the slot and ", delivery.pages, " pages of abandoned hand-off ",
              ticket, " until ", engine_.peer_status(sender).name,
              " answers or its process ends: ", engine_.provider(), " cannot stop a write that it has begun");
}

bool Receiver::has_lost_delivery() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(deliveries_, [&](const auto& entry) {
    return entry.second.uses(region_) && entry.second.revocable && entry.second.is_lost();
  });
}

void Receiver::register_anew() {
  if (next_registration_ && !next_registration_->passed()) return;
  try {
    const transfer::Region fresh = engine_.register_memory(setup_.cache.data, setup_.cache.bytes);
    next_registration_.reset();
    const std::scoped_lock lock(mutex_);
    old_region_ = std::exchange(region_, fresh);
  } catch (const Error& error) {
    if (!next_registration_) {
      log_warning(setup_.transfer.name,
                  " keeps a lost hand-off's pages until it can register its cache again (", error.what(),
                  ")");
    }
    next_registration_.emplace(kRegistrationPause);
  }
}

void Receiver::close_old_region_if_unwanted() {
  std::vector<Ticket> lost;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [ticket, delivery] : deliveries_) {
      if (!delivery.uses(*old_region_)) continue;
      if (!delivery.grace) return;
      if (delivery.revocable) lost.push_back(ticket);
    }
  }
  engine_.deregister(*old_region_, kRevokingTime);
  old_region_.reset();
  for (const Ticket ticket : lost) {
    settle(ticket, "its prefiller was cut off");
    engine_.reset_counter(ticket);
  }
}

}  // namespace shunter
