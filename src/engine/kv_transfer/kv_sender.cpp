#include "engine/kv_transfer/kv_sender.h"

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "device/trace_range.h"

namespace shunter {
namespace {

/// The limit is per transfer. It is low because a write's timeout starts when it is posted, and only unposted
/// writes can be cancelled.
constexpr int kMaxWritesInFlight = 8;

}  // namespace

KvSender::KvSender(Setup setup, ShutdownState& shutdown)
    : setup_(std::move(setup)), engine_(setup_.transfer, std::move(setup_.hardware)) {
  source_ = engine_.register_memory(setup_.cache.data, setup_.cache.bytes);
  flag_ = engine_.make_flag();
  engine_.watch(flag_, [this](uint32_t /*before*/, uint32_t now) { update([&] { queue_layers(now); }); });
  engine_.on_message([this](const transfer::Message& message) { update([&] { on_claim_reply(message); }); });
  watchdog_.emplace(setup_.transfer.name, engine_, shutdown,
                    [this] { update([&] { fail_overdue_claims(); }); });
}

const KvSender::Target* KvSender::OutgoingTransfer::first_ungranted_target() const {
  const auto found = std::ranges::find_if(targets, [](const Target& target) { return !target.cache; });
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
                                               .senders = shard.layout.tensor});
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

void KvSender::on_claim_reply(const transfer::Message& message) {
  const auto [claim, descriptor] = decode_claim_reply(message.bytes);
  if (descriptor.empty()) return on_refusal(message.from, claim);
  const auto found = transfers_.find(claim.sender_transfer_id);
  if (found == transfers_.end()) {
    // The transfer ended while this grant was in flight, so it wrote nothing.
    engine_.send(message.from, encode(CompletionMessage{.transfer_id = claim.transfer_id}));
    return;
  }
  std::vector<Target>& targets = found->second.targets;
  const auto target = std::ranges::find(targets, message.from, &Target::peer);
  if (target == targets.end()) return;
  try {
    target->cache = engine_.import_region(descriptor);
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
    engine_.write_pages({.from = source_,
                         .from_pages = copy.from.pages(),
                         .to = *outgoing.targets[copy.target].cache,
                         .to_pages = copy.to.pages(),
                         .page_bytes = copy.page_bytes,
                         .immediate = outgoing.reservation.transfer_id},
                        completion_callback(transfer_id, row));
    ++outgoing.operations;
    ++outgoing.targets[copy.target].writes;
  }
}

void KvSender::send_completion_messages(TransferId transfer_id, OutgoingTransfer& outgoing) {
  outgoing.completion_sent = true;
  const bool complete = !outgoing.is_stopped();
  for (const Target& target : outgoing.targets) {
    if (!target.cache) continue;
    const CompletionMessage done{.transfer_id = outgoing.reservation.transfer_id,
                                 .writes = target.writes,
                                 .complete = complete ? 1 : 0};
    // A transfer is usually aborted because its decoder has gone, so the delivery of an incomplete transfer's
    // message is not awaited.
    engine_.send(target.peer, encode(done),
                 complete ? completion_callback(transfer_id, std::nullopt) : nullptr);
    if (complete) ++outgoing.operations;
  }
}

transfer::Callback KvSender::completion_callback(TransferId transfer_id, std::optional<size_t> timeline_row) {
  return [this, transfer_id, timeline_row](const transfer::Status& status) {
    update([&] {
      OutgoingTransfer& outgoing = transfers_.at(transfer_id);
      --outgoing.operations;
      if (!status.ok() && outgoing.failure.empty()) outgoing.failure = status.message;
      if (timeline_row) outgoing.timeline.layers[*timeline_row].landed = outgoing.age();
      advance(transfer_id);
    });
  };
}

}  // namespace shunter
