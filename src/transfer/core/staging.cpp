#include "transfer/core/staging.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "transfer/core/core.h"

namespace shunter::transfer {
namespace {

constexpr int64_t kSlotBytes = 512 << 10;
constexpr int kSegmentsPerSlot = 512;  // At 12 bytes a segment, their list fits one message.
// A copy gets at least this long, so that a healthy GPU is not reported for an operation that was about to
// time out anyway.
constexpr Seconds kLeastCopyTime{0.05};

}  // namespace

void Staging::prepare() {
  if (!pinned_) pinned_ = core_.hardware.gpu->allocate_pinned(kSlotBytes);
}

void Staging::open(PeerState& peer, PeerSlots& slots_of_peer) {
  slots_of_peer.outbound = &core_.regions.allocate(kSlots * kSlotBytes, /*remote=*/false);
  core_.control.request(
      peer, MessageType::kOpenStaging, {}, [&slots_of_peer, &peer](const ControlMessage& reply) {
        Descriptor slots = decode_descriptor(reply.body);
        require<InvalidInput>(slots.bytes == kSlots * kSlotBytes && std::ssize(slots.keys) >= peer.nics,
                              "the staging slots have another shape");
        slots_of_peer.remote = std::move(slots);
      });
}

void Staging::serve_open(PeerState& peer, const ControlMessage& request) {
  PeerSlots& slots_of_peer = peer_slots_[peer.number];
  if (slots_of_peer.inbound == nullptr) {
    slots_of_peer.inbound = &core_.regions.allocate(kSlots * kSlotBytes, /*remote=*/true);
    slots_of_peer.inbound->holders = {&peer};
  }
  core_.control.reply(peer, request.token, true, slots_of_peer.inbound->descriptor);
}

/// Returns the bytes packed.
int64_t Staging::pack(const Job& job, std::byte* slot, Encoder& unpack) {
  const RegionState& source = *job.operation->source;
  const int64_t limit = std::min({kSlotBytes, core_.writer.max_write_bytes(), job.bytes - job.posted_bytes});
  int64_t packed = 0;
  for (int count = 0; count < kSegmentsPerSlot && packed < limit; ++count) {
    const Segment segment = segment_at(job, job.posted_bytes + packed);
    const int64_t bytes = std::min(segment.bytes, limit - packed);
    if (source.on_gpu) {
      core_.hardware.gpu->copy(static_cast<std::byte*>(pinned_.get()) + packed,
                               source.data + segment.from_offset, bytes);
    } else {
      std::memcpy(slot + packed, source.data + segment.from_offset, bytes);
    }
    unpack.number(segment.to_offset).number(bytes, 4);
    packed += bytes;
  }
  if (source.on_gpu) {
    const Seconds left = job.operation->deadline - Clock::now();
    core_.hardware.gpu->finish_copies(Deadline(std::max(left, kLeastCopyTime)));
    std::memcpy(slot, pinned_.get(), packed);
  }
  return packed;
}

bool Staging::post_next(Job& job) {
  PeerState& peer = *job.to->peer;
  PeerSlots& slots_of_peer = peer_slots_[peer.number];
  if (slots_of_peer.outbound == nullptr) open(peer, slots_of_peer);
  const auto slot = std::ranges::find(slots_of_peer.slots, nullptr, &Slot::job);
  const int nic = core_.writer.choose_nic(job);
  if (!slots_of_peer.remote || slot == slots_of_peer.slots.end() ||
      peer.in_flight[nic] == core_.options.max_pieces_per_peer)
    return false;

  const int index = static_cast<int>(slot - slots_of_peer.slots.begin());
  Encoder unpack(slot->unpack);
  unpack.number(slots_of_peer.remote->region).number(index, 1).number(job.to->number);
  const int64_t bytes = pack(job, slots_of_peer.outbound->data + index * kSlotBytes, unpack);
  WriteRequest request{.peer = peer.number,
                       .from = slots_of_peer.outbound->buffer(nic, index * kSlotBytes, bytes),
                       .to = slots_of_peer.remote->keys[nic]};
  request.to.address += index * kSlotBytes;
  if (!core_.writer.post(job, nic, request, *slots_of_peer.outbound, index)) return false;
  slot->job = &job;
  return true;
}

void Staging::slot_written(const WorkRequest& work) {
  Slot& slot = peer_slots_[work.peer->number].slots[work.staging_slot];
  const auto on_reply = [this, &slot](const ControlMessage& reply) {
    Job& job = *std::exchange(slot.job, nullptr);
    if (!reply.accepted) Writer::abandon(job, "its region has been deregistered");
    core_.writer.landed(job);
  };
  core_.control.request(*work.peer, MessageType::kUnpack, slot.unpack, on_reply, 1U << work.nic);
}

void Staging::serve_unpack(PeerState& peer, const ControlMessage& request) {
  const RegionState* slots = peer_slots_[peer.number].inbound;
  Decoder decoder(request.body, "request to unpack");
  const uint64_t slots_number = decoder.number();
  const uint64_t index = decoder.number(1);
  require<InvalidInput>(slots != nullptr && slots->number == slots_number && index < kSlots,
                        "there is no such slot");
  const RegionState* target = core_.regions.find(decoder.number());
  if (target == nullptr || std::ranges::count(target->holders, &peer) == 0) {
    return core_.control.reply(peer, request.token, false);
  }

  // Every segment is checked before any is copied.
  uint64_t total = 0;
  for (Decoder list = decoder; !list.empty();) {
    const uint64_t offset = list.number();
    const uint64_t bytes = list.number(4);
    const auto size = static_cast<uint64_t>(target->bytes);
    total += bytes;
    require<InvalidInput>(offset <= size && bytes <= size - offset && total <= kSlotBytes,
                          "a segment does not fit");
  }
  const std::byte* from = slots->data + index * kSlotBytes;
  if (target->on_gpu) {
    // A `pack` that ran out of time has left copies queued, which would overwrite these bytes.
    core_.hardware.gpu->finish_copies(Deadline(core_.options.timeout));
    from = static_cast<std::byte*>(std::memcpy(pinned_.get(), from, total));
  }
  while (!decoder.empty()) {
    std::byte* to = target->data + decoder.number();
    const auto bytes = static_cast<int64_t>(decoder.number(4));
    if (target->on_gpu) {
      core_.hardware.gpu->copy(to, from, bytes);
    } else {
      std::memcpy(to, from, bytes);
    }
    from += bytes;
  }
  if (target->on_gpu) core_.hardware.gpu->finish_copies(Deadline(core_.options.timeout));
  core_.control.reply(peer, request.token, true);
}

void Staging::forget(PeerState& peer) {
  const auto node = peer_slots_.extract(peer.number);
  if (!node) return;
  if (node.mapped().inbound != nullptr) core_.regions.close(*node.mapped().inbound);
  if (node.mapped().outbound != nullptr) core_.regions.close_when_unread(*node.mapped().outbound);
}

}  // namespace shunter::transfer
