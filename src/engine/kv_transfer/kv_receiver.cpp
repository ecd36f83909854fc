#include "engine/kv_transfer/kv_receiver.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace shunter {
namespace {

/// How long the prefiller of an aborted transfer gets to finish its step and its writes.
constexpr Seconds kGracePeriod{1};
/// How long prefillers get to release a registration. A slower one is disconnected, which also fails its
/// other transfers.
constexpr Seconds kDeregisterTimeout{3};
/// Retries are spaced out because each registration blocks the TransferEngine's polling thread.
constexpr Seconds kRegistrationRetryInterval{1};
/// How often a sender that cannot be cut off is asked to stop.
constexpr Seconds kStopRequestInterval{0.5};
/// A healthy sender stops well within this time after an abort, so only a longer hold is logged.
constexpr Seconds kHoldWarningThreshold{3};

}  // namespace

KvReceiver::KvReceiver(Setup setup, ShutdownState& shutdown, SharedCache* shared, std::string map_obstacle)
    : setup_(std::move(setup)),
      shared_(shared),
      map_obstacle_(std::move(map_obstacle)),
      engine_(setup_.transfer, std::move(setup_.hardware)) {
  region_ = engine_.register_memory(setup_.cache.data, setup_.cache.bytes);
  engine_.on_message([this](const transfer::Message& message) { on_control_message(message); });
  watchdog_.emplace(setup_.transfer.name, engine_, shutdown, [this] { sweep(); });
}

KvReceiver::~KvReceiver() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
}

void KvReceiver::execute(const ConnectorCommand& command) {
  std::unique_lock lock(mutex_);
  if (command.abort) {
    const auto found = transfers_.find(command.transfer_id);
    if (found == transfers_.end()) return;
    found->second.grace.emplace(kGracePeriod);
    return await_writes_if_senders_done(command.transfer_id, found->second);
  }
  transfers_[command.transfer_id] = {
      .pages = command.reservation.pages.size(), .slot = command.reservation.slot, .ticket = ++last_ticket_};
  lock.unlock();
  setup_.listener({.rank = setup_.cache.shard.rank,
                   .transfer_id = command.transfer_id,
                   .address = engine_.address(),
                   .layouts = setup_.cache.layouts(),
                   .settings = settings()});
}

void KvReceiver::on_control_message(const transfer::Message& message) {
  const ControlMessage control = decode_control_message(message.bytes);
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  if (const Claim* claim = std::get_if<Claim>(&control)) {
    engine_.send(message.from, encode(answer_claim(message.from, *claim)));
  } else if (const CompletionMessage* done = std::get_if<CompletionMessage>(&control)) {
    on_completion_message(message.from, *done);
  } else if (const WritesStopped* stopped = std::get_if<WritesStopped>(&control)) {
    const Claim& ended = stopped->claim;
    Grant* grant = find_grant(ended.transfer_id, message.from);
    // A sender that got the same prefill request twice also answers the refusal of its second claim, which
    // says nothing about the writes under the first.
    if (grant != nullptr && grant->claim.sender_transfer_id == ended.sender_transfer_id)
      grant->stopped = true;
  }
}

KvReceiver::Grant* KvReceiver::find_grant(TransferId transfer_id, transfer::Peer sender) {
  const auto found = transfers_.find(transfer_id);
  if (found == transfers_.end() || !found->second.grants.contains(sender)) return nullptr;
  return &found->second.grants.at(sender);
}

ClaimReply KvReceiver::answer_claim(transfer::Peer sender, const Claim& claim) {
  const auto found = transfers_.find(claim.transfer_id);
  if (found == transfers_.end() || found->second.grace) return {claim};
  IncomingTransfer& incoming = found->second;
  if (incoming.granted.empty()) {
    incoming.region = region_;
    incoming.senders = claim.senders;
  }
  // Prefillers of the same TP size shard the cache alike, so it is harmless if the grants go to ranks of
  // different prefillers.
  if (claim.senders != incoming.senders || !incoming.granted.insert(claim.sender).second) return {claim};
  incoming.revocable = incoming.revocable && engine_.can_revoke(incoming.region, sender);
  ClaimReply reply{claim, incoming.region.descriptor()};
  if (claim.map.writer != 0) {
    try {
      require(shared_ != nullptr, map_obstacle_);
      reply.offer = shared_->offer(claim.map, incoming.slot, incoming.ticket);
    } catch (const Error& error) {
      reply.map_obstacle = error.what();
    }
  }
  incoming.grants[sender] = {claim, reply.offer.has_value()};
  return reply;
}

void KvReceiver::on_completion_message(transfer::Peer sender, const CompletionMessage& done) {
  if (Grant* grant = find_grant(done.transfer_id, sender)) grant->stopped = true;
  const auto found = transfers_.find(done.transfer_id);
  if (found == transfers_.end()) return;
  IncomingTransfer& incoming = found->second;
  ++incoming.senders_done;
  incoming.writes += done.writes;
  incoming.has_snapshot = incoming.has_snapshot && done.has_snapshot != 0;
  incoming.cached_tokens = done.cached_tokens;
  incoming.complete = incoming.complete && done.complete != 0;
  await_writes_if_senders_done(done.transfer_id, incoming);
}

void KvReceiver::await_writes_if_senders_done(TransferId transfer_id, IncomingTransfer& incoming) {
  const int64_t due = incoming.grace ? std::ssize(incoming.granted) : incoming.senders;
  if (incoming.senders_done != due || std::exchange(incoming.counting, true)) return;
  // If this wait fails, the transfer stays open until it is aborted and sweep() frees it.
  engine_.expect(
      {.immediate = transfer_id, .count = incoming.writes},
      [this, transfer_id, complete = incoming.complete && !incoming.grace](const transfer::Status& status) {
        if (status.ok()) finish_transfer(transfer_id, complete ? "" : "it was abandoned");
      });
}

void KvReceiver::finish_transfer(TransferId transfer_id, const std::string& failure) {
  int32_t cached_tokens = 0;
  bool has_snapshot = false;
  {
    const std::scoped_lock lock(mutex_);
    const auto ended = transfers_.extract(transfer_id);
    if (!ended) return;
    cached_tokens = ended.mapped().cached_tokens;
    has_snapshot = ended.mapped().has_snapshot;
    if (ended.mapped().logged)
      log_warning(setup_.transfer.name, " frees the memory of hand-off ", transfer_id,
                  ": its prefiller has stopped");
  }
  setup_.listener({.rank = setup_.cache.shard.rank,
                   .transfer_id = transfer_id,
                   .finished = true,
                   .failure = failure,
                   .cached_tokens = cached_tokens,
                   .has_snapshot = has_snapshot});
}

void KvReceiver::cut_off(TransferId transfer_id, const std::string& failure) {
  {
    const std::scoped_lock lock(mutex_);
    const auto found = transfers_.find(transfer_id);
    if (found != transfers_.end() && std::ranges::any_of(found->second.grants, [](const auto& entry) {
          return entry.second.was_offered_mapping;
        })) {
      found->second.cut_off = failure;
      return;
    }
  }
  finish_transfer(transfer_id, failure);
}

void KvReceiver::sweep() {
  poll_irrevocable_senders();
  if (!old_region_ && has_lost_transfer()) reregister_cache();
  if (old_region_) close_old_region_if_unused();
  if (shared_ != nullptr) cut_off_peer_writes();
}

void KvReceiver::poll_irrevocable_senders() {
  const std::scoped_lock lock(mutex_);
  for (auto& [transfer_id, incoming] : transfers_) {
    if (incoming.revocable || !incoming.is_lost() || !incoming.cut_off.empty()) continue;
    bool all_stopped = true;
    for (auto& [sender, grant] : incoming.grants) {
      grant.stopped = grant.stopped || engine_.has_stopped(sender);
      if (grant.stopped) continue;
      all_stopped = false;
      request_stop(sender, grant);
      log_held(transfer_id, incoming, sender, engine_.provider());
    }
    if (!all_stopped) continue;
    // Even a wait for zero writes flushes the NICs' writes into GPU memory.
    engine_.expect({.count = 0}, [this, transfer_id = transfer_id](const transfer::Status& status) {
      if (!status.ok()) return;
      engine_.reset_counter(transfer_id);
      cut_off(transfer_id, "it was abandoned");
    });
  }
}

void KvReceiver::request_stop(transfer::Peer sender, Grant& grant) {
  if (grant.stop_request_in_flight || (grant.next_stop_request && !grant.next_stop_request->passed())) return;
  grant.next_stop_request.emplace(kStopRequestInterval);
  try {
    // The TransferEngine disconnects a sender that stays silent, but the sender may have resumed since.
    engine_.connect(engine_.peer_status(sender).address);
    engine_.send(sender, encode(ClaimReply{grant.claim}),
                 [this, sender, transfer_id = grant.claim.transfer_id](const transfer::Status& /*status*/) {
                   const std::scoped_lock lock(mutex_);
                   if (Grant* asked = find_grant(transfer_id, sender)) asked->stop_request_in_flight = false;
                 });
    grant.stop_request_in_flight = true;
  } catch (const Error&) {  // The sender is unreachable, and is asked again after the interval.
  }
}

void KvReceiver::log_held(TransferId transfer_id, IncomingTransfer& incoming, transfer::Peer sender,
                          const std::string& way) {
  const Seconds held = kGracePeriod - incoming.grace.value().left();
  if (held < kHoldWarningThreshold || std::exchange(incoming.logged, true)) return;
  log_warning(setup_.transfer.name, " holds the slot and ", incoming.pages, " pages of abandoned hand-off ",
              transfer_id, " until ", engine_.peer_status(sender).name, " answers or its process ends: ", way,
              " cannot stop a write that it has begun");
}

bool KvReceiver::has_lost_transfer() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(transfers_, [&](const auto& entry) {
    return entry.second.uses(region_) && entry.second.revocable && entry.second.is_lost();
  });
}

void KvReceiver::reregister_cache() {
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
    next_registration_.emplace(kRegistrationRetryInterval);
  }
}

void KvReceiver::close_old_region_if_unused() {
  std::vector<TransferId> lost;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [transfer_id, incoming] : transfers_) {
      if (!incoming.uses(*old_region_)) continue;
      if (!incoming.grace) return;
      if (incoming.revocable) lost.push_back(transfer_id);
    }
  }
  engine_.deregister(*old_region_, kDeregisterTimeout);
  old_region_.reset();
  for (const TransferId transfer_id : lost) {
    cut_off(transfer_id, "its prefiller was cut off");
    engine_.reset_counter(transfer_id);
  }
}

void KvReceiver::cut_off_peer_writes() {
  shared_->sweep();
  std::map<TransferId, IncomingTransfer>
      lost;  // They are copied, so that no wait for the device holds the lock.
  {
    const std::scoped_lock lock(mutex_);
    std::ranges::copy_if(transfers_, std::inserter(lost, lost.end()),
                         [](const auto& entry) { return !entry.second.cut_off.empty(); });
  }
  for (const auto& [transfer_id, incoming] : lost) {
    shared_->revoke(incoming.slot, incoming.ticket);
    bool is_written = false;
    for (const auto& [sender, grant] : incoming.grants)
      is_written = has_peer_writes(transfer_id, sender, grant, incoming.ticket) || is_written;
    if (!is_written) finish_transfer(transfer_id, incoming.cut_off);
  }
}

bool KvReceiver::has_peer_writes(TransferId transfer_id, transfer::Peer sender, const Grant& grant,
                                 uint64_t ticket) {
  if (!grant.was_offered_mapping || grant.stopped) return false;
  const bool is_writing = shared_->is_writing(grant.claim.map, ticket) && !engine_.has_stopped(sender);
  const std::scoped_lock lock(mutex_);
  Grant* current = find_grant(transfer_id, sender);
  if (current == nullptr || closed_) return is_writing;
  request_stop(sender, *current);  // The sender cannot tell by itself that its writes are being skipped.
  if (is_writing) log_held(transfer_id, transfers_.at(transfer_id), sender, "peer memory");
  return is_writing;
}

}  // namespace shunter
