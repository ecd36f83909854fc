#include "transfer/core/control_channel.h"

#include <bit>
#include <cstring>

#include "base/check.h"
#include "transfer/core/core.h"

namespace shunter::transfer {
namespace {

constexpr int kReceivesPerNic = 32;
constexpr int kSendsPerBlock = 16;
// A limit for each peer, which bounds the buffers that a dead one keeps.
constexpr int kMaxLettersInFlight = 8;

template <typename Map>
void erase_peer(Map& map, Peer peer) {
  map.erase(map.lower_bound({peer, 0}), map.upper_bound({peer, UINT64_MAX}));
}

}  // namespace

void Messenger::start() {
  const int count = core_.nic_count() * kReceivesPerNic;
  RegionState& block = core_.regions.allocate(count * kWireMessageBytes, /*remote=*/false);
  for (int i = 0; i < count; ++i) {
    idle_receives_.push_back(buffers_.emplace_back(Piece{.kind = Piece::Kind::kReceive,
                                                         .nic = i / kReceivesPerNic,
                                                         .region = &block,
                                                         .offset = i * kWireMessageBytes}));
  }
  post_receives();
}

void Messenger::post_receives() {
  Chain<Piece> idle = std::exchange(idle_receives_, {});
  while (Piece* piece = idle.pop()) {
    const Buffer buffer = piece->region->buffer(piece->nic, piece->offset, kWireMessageBytes);
    if (!core_.nic(piece->nic).receive(buffer, piece)) idle_receives_.push_back(*piece);
  }
}

void Messenger::request(PeerState& peer, MessageType type, ByteView body, OnReply on_reply, NicSet nics) {
  const uint64_t token = next_token_++;
  if (on_reply) pending_[{peer.number, token}].on_reply = std::move(on_reply);
  enqueue(peer, {.type = type, .token = token, .body = body}, nics);
}

void Messenger::reply(PeerState& peer, uint64_t token, bool accepted, ByteView body, NicSet nics) {
  enqueue(peer, {.type = MessageType::kReply, .token = token, .accepted = accepted, .body = body}, nics);
}

void Messenger::enqueue(PeerState& peer, Envelope envelope, NicSet nics) {
  envelope.from = core_.self.session;
  envelope.to = peer.address.session;
  envelope.generation = peer.our_generation;
  envelope.copies = std::popcount(nics);
  Letter& letter = letters_.take();
  encode(envelope, letter.bytes);
  letter.nics = nics;
  letter.is_hello = envelope.type == MessageType::kHello;
  peer.letters.push_back(letter);
  core_.schedule(peer);
}

Piece& Messenger::take_send_buffer() {
  if (free_sends_.front() == nullptr) {
    RegionState& block = core_.regions.allocate(kSendsPerBlock * kWireMessageBytes, /*remote=*/false);
    for (int i = 0; i < kSendsPerBlock; ++i) {
      free_sends_.push_back(buffers_.emplace_back(
          Piece{.kind = Piece::Kind::kSend, .region = &block, .offset = i * kWireMessageBytes}));
    }
  }
  return *free_sends_.front();
}

bool Messenger::pump(PeerState& peer) {
  bool any = false;
  while (Letter* letter = peer.letters.front()) {
    if (peer.phase != PeerState::Phase::kReady && !letter->is_hello) break;
    if (peer.letters_in_flight == kMaxLettersInFlight) break;
    Piece& piece = take_send_buffer();
    piece.nic = std::countr_zero(letter->nics);
    piece.peer = &peer;
    piece.epoch = peer.epoch;
    const Buffer buffer = piece.region->buffer(piece.nic, piece.offset, std::ssize(letter->bytes));
    std::memcpy(buffer.data, letter->bytes.data(), buffer.bytes);
    if (!core_.nic(piece.nic).send(peer.number, buffer, &piece)) break;
    free_sends_.pop();
    ++peer.letters_in_flight;
    any = true;
    letter->nics &= letter->nics - 1;
    if (letter->nics == 0) letters_.give_back(*peer.letters.pop());
  }
  return any;
}

void Messenger::sent(Piece& piece) {
  if (piece.epoch == piece.peer->epoch) --piece.peer->letters_in_flight;
  free_sends_.push_front(piece);
}

void Messenger::received(Piece& piece, int64_t bytes) {
  idle_receives_.push_back(piece);
  try {
    open({piece.region->data + piece.offset, static_cast<size_t>(std::min(bytes, kWireMessageBytes))});
  } catch (const InvalidInput&) {
    ++core_.statistics.rejected_messages;
  }
}

void Messenger::open(ByteView bytes) {
  const Envelope envelope = decode_envelope(bytes);
  require<InvalidInput>(envelope.to == core_.self.session, "the message is for another engine");
  PeerState& peer = core_.peers.sender_of(envelope);
  if (envelope.type == MessageType::kReply) {
    take_reply(peer, envelope);
  } else if (is_last_copy(peer, envelope)) {
    core_.serve(peer, envelope);
  }
}

void Messenger::take_reply(PeerState& peer, const Envelope& reply) {
  const auto found = pending_.find({peer.number, reply.token});
  require<InvalidInput>(found != pending_.end(), "the reply answers nothing");
  if (++found->second.copies < reply.copies) return;
  const OnReply on_reply = std::move(found->second.on_reply);
  pending_.erase(found);
  on_reply(reply);
}

bool Messenger::is_last_copy(PeerState& peer, const Envelope& request) {
  if (request.copies == 1) return true;
  const Key key{peer.number, request.token};
  if (++copies_seen_[key] < request.copies) return false;
  copies_seen_.erase(key);
  return true;
}

void Messenger::forget(PeerState& peer) {
  while (Letter* letter = peer.letters.pop()) letters_.give_back(*letter);
  peer.letters_in_flight = 0;
  erase_peer(pending_, peer.number);
  erase_peer(copies_seen_, peer.number);
}

}  // namespace shunter::transfer
