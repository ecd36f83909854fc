#include "engine/kv_transfer/kv_sender.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "device/trace_range.h"

namespace shunter {
namespace {

/// The limit is per transfer. It is low because a write's timeout starts when it is posted, and only unposted
/// writes can be cancelled.
constexpr int kMaxWritesInFlight = 8;

constexpr Seconds kPingInterval{1};
/// This is shorter than a dead decoder's successor takes to start and measure its free memory.
constexpr Seconds kPingTimeout{5};

}  // namespace

KvSender::KvSender(Setup setup, ShutdownState& shutdown, std::unique_ptr<PeerWriter> peer_writer)
    : setup_(std::move(setup)),
      peer_writer_(std::move(peer_writer)),
      engine_(setup_.transfer, std::move(setup_.hardware)) {
  source_ = engine_.register_memory(setup_.cache.data, setup_.cache.bytes);
  flag_ = engine_.make_flag();
  engine_.watch(flag_, [this](uint32_t /*before*/, uint32_t now) { update([&] { queue_layers(now); }); });
  if (peer_writer_) {
    peer_flag_ = engine_.make_flag();
    engine_.watch(peer_flag_,
                  [this](uint32_t /*before*/, uint32_t now) { update([&] { on_peer_writes_landed(now); }); });
  }
  engine_.on_message([this](const transfer::Message& message) {
    const ClaimReply reply = decode_claim_reply(message.bytes);
    std::optional<MappedCache> mapped = try_mapping(message.from, reply);
    update([&] { on_claim_reply(message.from, reply, std::move(mapped)); });
  });
  watchdog_.emplace(setup_.transfer.name, engine_, shutdown, [this] { tick(); });
}

/// Closing the TransferEngine tells decoders that nothing more can land, so the device must finish first.
KvSender::~KvSender() {
  if (!peer_writer_) return;
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  try {
    peer_writer_->stream().synchronize(Deadline(setup_.transfer.timeout));
  } catch (const Error&) {  // The device has failed, which the rank reports.
  }
}

void KvSender::tick() {
  update([&] {
    fail_overdue_claims();
    on_peer_writes_landed(peer_writer_ ? peer_flag_.load() : 0);
    require(peer_writes_.empty() || !peer_writes_.front().deadline.passed(),
            "its device did not finish a write to peer memory within ", setup_.transfer.timeout.count(),
            " s");
  });
  if (!peer_writer_) return;
  peer_writer_->sweep();
  if (next_pings_.passed()) ping_idle_decoders();
}

void KvSender::ping_idle_decoders() {
  next_pings_ = Deadline(kPingInterval);
  for (const transfer::Peer decoder : peer_writer_->idle_fabric_decoders()) {
    const std::scoped_lock lock(mutex_);
    if (pinged_.contains(decoder)) continue;
    const auto on_delivery = [this, decoder](const transfer::Status& status) {
      if (!status.ok()) peer_writer_->unmap(decoder);
      update([&] { pinged_.erase(decoder); });
    };
    try {
      engine_.send(decoder, encode(Ping{}), on_delivery, std::min(kPingTimeout, setup_.transfer.timeout));
      pinged_.insert(decoder);
    } catch (const Error&) {
      peer_writer_->unmap(decoder);
    }
  }
}

const KvSender::Target* KvSender::OutgoingTransfer::first_ungranted_target() const {
  const auto found =
      std::ranges::find_if(targets, [](const Target& target) { return !target.has_granted(); });
  return found == targets.end() ? nullptr : &*found;
}

void KvSender::update(const std::function<void()>& change) {
  std::vector<ConnectorOutput> outputs;
  {
    const std::scoped_lock lock(mutex_);
    change();
    outputs.swap(outputs_);
  }
  for (ConnectorOutput& output : outputs) setup_.listener(std::move(output));
}

void KvSender::execute(const ConnectorCommand& command) {
  update([&] {
    if (!command.abort) open(command.transfer_id, command.reservation);
    const auto found = transfers_.find(command.transfer_id);
    if (found == transfers_.end()) return;
    found->second.aborted = command.abort;
    advance(command.transfer_id);
  });
}

void KvSender::open(TransferId transfer_id, const Reservation& reservation) {
  OutgoingTransfer& outgoing = transfers_[transfer_id];
  outgoing.reservation = reservation;
  try {
    require(reservation.layouts.size() == setup_.cache.parts.size(),
            "the prefill request is for another kind of cache");
    for (const transfer::Bytes& address : reservation.addresses)
      outgoing.targets.push_back({engine_.connect(address)});
  } catch (const Error& error) {
    outgoing.failure = error.what();
  }
}

void KvSender::claim(TransferId transfer_id) {
  const auto found = transfers_.find(transfer_id);
  if (found == transfers_.end() || found->second.reply_deadline) return;
  OutgoingTransfer& outgoing = found->second;
  outgoing.reply_deadline.emplace(setup_.transfer.timeout);
  const Shard& shard = setup_.cache.shard;
  const transfer::Bytes message = encode(Claim{.transfer_id = outgoing.reservation.transfer_id,
                                               .sender_transfer_id = transfer_id,
                                               .sender = shard.rank % shard.layout.tensor,
                                               .senders = shard.layout.tensor,
                                               .map = peer_writer_ ? peer_writer_->request() : MapRequest{}});
  try {
    for (const Target& target : outgoing.targets) {
      engine_.send(target.peer, message, [this, transfer_id](const transfer::Status& status) {
        if (!status.ok()) update([&] { fail(transfer_id, status.message); });
      });
    }
  } catch (const Error& error) {
    fail(transfer_id, error.what());
  }
}

std::optional<MappedCache> KvSender::try_mapping(transfer::Peer decoder, const ClaimReply& reply) {
  if (!peer_writer_ || reply.descriptor.empty()) return std::nullopt;
  std::optional<MappedCache> mapped;
  std::string how;
  try {
    if (!reply.offer) throw Error(reply.map_obstacle);
    mapped = peer_writer_->map(decoder, *reply.offer);
    how = text("through peer memory, by ", reply.offer->on_fabric != 0 ? "fabric handle" : "file descriptor");
  } catch (const Error& error) {
    how = text("over ", engine_.provider(), ", because it cannot map that cache: ", error.what());
  }
  // A fleet has thousands of pairs of ranks, so each rank logs each way only once.
  if (logged_.insert(how).second)
    write_log({mapped ? LogLevel::kInfo : LogLevel::kWarning,
               text(setup_.transfer.name, " writes to ", engine_.peer_status(decoder).name, " ", how)});
  return mapped;
}

void KvSender::on_claim_reply(transfer::Peer decoder, const ClaimReply& reply,
                              std::optional<MappedCache> mapped) {
  const Claim& claim = reply.claim;
  if (reply.descriptor.empty()) return on_refusal(decoder, claim);
  const auto found = transfers_.find(claim.sender_transfer_id);
  if (found == transfers_.end()) {
    // The transfer ended while this grant was in flight, so it wrote nothing.
    engine_.send(decoder, encode(CompletionMessage{.transfer_id = claim.transfer_id}));
    return;
  }
  std::vector<Target>& targets = found->second.targets;
  const auto target = std::ranges::find(targets, decoder, &Target::peer);
  if (target == targets.end() || target->has_granted()) return;
  target->mapped = std::move(mapped);
  try {
    if (!target->mapped) target->cache = engine_.import_region(reply.descriptor);
  } catch (const Error& error) {
    return fail(claim.sender_transfer_id, error.what());
  }
  advance(claim.sender_transfer_id);
}

void KvSender::on_refusal(transfer::Peer decoder, const Claim& claim) {
  const transfer::PeerStatus status = engine_.peer_status(decoder);
  const bool had_ended = !transfers_.contains(claim.sender_transfer_id);
  fail(claim.sender_transfer_id, status.name + " has withdrawn the order, or it is filled already");
  // A decoder that waits for this answer asks again until it comes.
  if (had_ended && status.held_pieces == 0) engine_.send(decoder, encode(WritesStopped{claim}));
}

void KvSender::fail_overdue_claims() {
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    const auto& [transfer_id, outgoing] = *next++;  // fail() may erase this entry.
    const Target* silent = outgoing.first_ungranted_target();
    if (silent == nullptr || !outgoing.reply_deadline || !outgoing.reply_deadline->passed()) continue;
    fail(transfer_id, text(engine_.peer_status(silent->peer).name, " did not answer a claim within ",
                           setup_.transfer.timeout.count(), " s"));
  }
}

void KvSender::fail(TransferId transfer_id, const std::string& cause) {
  const auto found = transfers_.find(transfer_id);
  if (found == transfers_.end() || !found->second.failure.empty()) return;
  found->second.failure = cause;
  advance(transfer_id);
}

std::function<void(int64_t)> KvSender::begin_step(const std::vector<KvChunk>& kv_chunks, Stream& stream) {
  const uint32_t start = next_start_;
  update([&] {
    in_flight_.push_back({kv_chunks, start});
    for (const KvChunk& kv_chunk : kv_chunks) claim(kv_chunk.transfer_id);
  });
  if (kv_chunks.empty()) return nullptr;
  next_start_ += static_cast<uint32_t>(setup_.cache.layers);
  return [&stream, word = flag_.device, start](int64_t layer) {
    stream.signal(word, start + static_cast<uint32_t>(layer) + 1);
  };
}

void KvSender::end_step(const std::function<bool(size_t)>& finite) {
  update([&] {
    queue_layers(flag_.load());
    for (size_t index = 0; index < in_flight_.front().kv_chunks.size(); ++index) {
      const KvChunk& kv_chunk = in_flight_.front().kv_chunks[index];
      const auto found = transfers_.find(kv_chunk.transfer_id);
      if (found == transfers_.end()) continue;
      found->second.finite = found->second.finite && finite(index);
      if (kv_chunk.final_length == 0 || !found->second.finite) continue;
      require(in_flight_.front().layers_queued == setup_.cache.layers,
              "a step ended with layers unsignalled");
      found->second.computed = true;
      found->second.cached_tokens = kv_chunk.cached_tokens;
      found->second.has_snapshot = kv_chunk.snapshot_row != 0;
      found->second.timeline.prefilled = found->second.age();
      advance(kv_chunk.transfer_id);
    }
    in_flight_.pop_front();
  });
}

void KvSender::queue_layers(uint32_t flag) {
  for (InFlightStep& in_flight : in_flight_) {
    const int64_t cached =
        std::min<int64_t>(static_cast<int32_t>(flag - in_flight.start), setup_.cache.layers);
    for (; in_flight.layers_queued < cached; ++in_flight.layers_queued) {
      for (const KvChunk& kv_chunk : in_flight.kv_chunks) {
        const auto found = transfers_.find(kv_chunk.transfer_id);
        if (found == transfers_.end()) continue;
        OutgoingTransfer& outgoing = found->second;
        std::vector<LayerTransfer>& rows = outgoing.timeline.layers;
        LayerTransfer row{.layer = in_flight.layers_queued, .computed = outgoing.age()};
        for (PageCopy& copy : plan_layer_copies(setup_.cache, row.layer, kv_chunk, outgoing.reservation)) {
          row.bytes += std::ssize(copy.from.indices) * copy.page_bytes;
          outgoing.queued.emplace_back(std::move(copy), rows.size());
        }
        if (row.bytes > 0) rows.push_back(row);
        advance(kv_chunk.transfer_id);
      }
    }
  }
}

void KvSender::advance(TransferId transfer_id) {
  OutgoingTransfer& outgoing = transfers_.at(transfer_id);
  const bool granted = outgoing.first_ungranted_target() == nullptr;
  if (!granted && !outgoing.is_stopped()) return;
  try {
    if (outgoing.is_stopped()) outgoing.queued.clear();
    post_writes(transfer_id, outgoing);
    if (outgoing.operations > 0) return;
    // After a failed write, bytes may still land, so the decoder must get no completion message.
    if ((outgoing.failure.empty() || !granted) && !outgoing.completion_sent) {
      if (!outgoing.computed && !outgoing.is_stopped()) return;
      send_completion_messages(transfer_id, outgoing);
    }
  } catch (const Error& error) {
    outgoing.failure = error.what();
  }
  if (outgoing.operations > 0) return;
  outgoing.timeline.confirmed = outgoing.age();
  outputs_.push_back(
      {.rank = setup_.cache.shard.rank,
       .transfer_id = transfer_id,
       .finished = true,
       .failure = outgoing.failure.empty() && outgoing.aborted ? "it was cancelled" : outgoing.failure,
       .timeline = std::move(outgoing.timeline)});
  transfers_.erase(transfer_id);
}

void KvSender::post_writes(TransferId transfer_id, OutgoingTransfer& outgoing) {
  if (outgoing.queued.empty()) return;  // An empty range would only clutter a profile.
  const TraceRange range("post KV writes");
  for (; !outgoing.queued.empty() && outgoing.operations < kMaxWritesInFlight; outgoing.queued.pop_front()) {
    const auto& [copy, row] = outgoing.queued.front();
    Target& target = outgoing.targets[copy.target];
    if (target.mapped) {
      require(!closing_, "the prefiller is shutting down");
      peer_writer_->write({setup_.cache.data, static_cast<size_t>(setup_.cache.bytes)}, copy.from.pages(),
                          *target.mapped, copy.to.pages(), copy.page_bytes);
      peer_writer_->stream().signal(peer_flag_.device, ++last_serial_);
      peer_writes_.push_back({last_serial_, transfer_id, row, Deadline(setup_.transfer.timeout)});
    } else {
      engine_.write_pages({.from = source_,
                           .from_pages = copy.from.pages(),
                           .to = *target.cache,
                           .to_pages = copy.to.pages(),
                           .page_bytes = copy.page_bytes,
                           .immediate = outgoing.reservation.transfer_id},
                          completion_callback(transfer_id, row));
      ++target.writes;
    }
    ++outgoing.operations;
  }
}

void KvSender::send_completion_messages(TransferId transfer_id, OutgoingTransfer& outgoing) {
  outgoing.completion_sent = true;
  const bool complete = !outgoing.is_stopped();
  for (Target& target : outgoing.targets) {
    if (!target.has_granted()) continue;
    // A dead decoder's memory must not stay mapped until the message times out.
    if (target.mapped) target.mapped->memory.reset();
    const CompletionMessage done{.transfer_id = outgoing.reservation.transfer_id,
                                 .writes = target.writes,
                                 .complete = complete ? 1 : 0,
                                 .cached_tokens = outgoing.cached_tokens,
                                 .has_snapshot = outgoing.has_snapshot ? 1 : 0};
    // A transfer is usually aborted because its decoder has gone, so the delivery of an incomplete transfer's
    // message is not awaited.
    engine_.send(target.peer, encode(done),
                 complete ? completion_callback(transfer_id, std::nullopt) : nullptr);
    if (complete) ++outgoing.operations;
  }
}

transfer::Callback KvSender::completion_callback(TransferId transfer_id, std::optional<size_t> timeline_row) {
  return [this, transfer_id, timeline_row](const transfer::Status& status) {
    update([&] { end_operation(transfer_id, timeline_row, status); });
  };
}

void KvSender::on_peer_writes_landed(uint32_t serial) {
  while (!peer_writes_.empty() && static_cast<int32_t>(serial - peer_writes_.front().serial) >= 0) {
    const PeerWrite landed = peer_writes_.front();
    peer_writes_.pop_front();
    end_operation(landed.transfer_id, landed.timeline_row, {});
  }
}

void KvSender::end_operation(TransferId transfer_id, std::optional<size_t> timeline_row,
                             const transfer::Status& status) {
  OutgoingTransfer& outgoing = transfers_.at(transfer_id);
  --outgoing.operations;
  if (!status.ok() && outgoing.failure.empty()) outgoing.failure = status.message;
  if (timeline_row) outgoing.timeline.layers[*timeline_row].landed = outgoing.age();
  advance(transfer_id);
}

}  // namespace shunter
