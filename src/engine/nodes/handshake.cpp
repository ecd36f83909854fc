#include "engine/nodes/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "engine/nodes/socket_peer.h"

namespace shunter {
namespace {

/// A handshake's few bytes always fit the socket's buffer, so no send waits for the other end.
constexpr Seconds kNoWait{0};

}  // namespace

Handshake::Handshake(Link& link, Side side, std::string secret)
    : link_(link), side_(side), secret_(std::move(secret)) {
  require(RAND_bytes(own_nonce_.data(), sizeof(Token)) == 1, "OpenSSL has no random bytes");
  if (side_ == Side::kJoining) link_.send(MessageType::kChallenge, pack(own_nonce_), kNoWait);
}

void Handshake::advance(Seconds timeout) {
  const std::optional<Message> message = link_.receive(timeout, kMaxHandshakeMessageBytes);
  if (message) their_nonce_ ? on_proof(*message) : on_challenge(*message);
}

void Handshake::on_challenge(const Message& message) {
  require<AuthenticationError>(
      message.type == MessageType::kChallenge && message.body.size() == sizeof(Token),
      "runs another version of Shunter");
  unpack(message.body, their_nonce_.emplace());
  // A socket that connects to a free port of its own host can be given that very port, and so read its own
  // challenge (a TCP self-connect).
  require(their_nonce_ != own_nonce_, "nothing listens there");
  if (side_ == Side::kNode0) {
    link_.send(MessageType::kChallenge, pack(own_nonce_), kNoWait);
  } else {
    link_.send(MessageType::kProof, pack(proof_by(side_)), kNoWait);
  }
}

void Handshake::on_proof(const Message& message) {
  const Token expected = proof_by(side_ == Side::kNode0 ? Side::kJoining : Side::kNode0);
  const bool matches = message.type == MessageType::kProof && message.body.size() == sizeof(Token) &&
                       CRYPTO_memcmp(message.body.data(), expected.data(), sizeof(Token)) == 0;
  if (secret_.empty()) {
    require<AuthenticationError>(
        matches && peer_user(link_.socket()) == geteuid(),
        "has a cluster secret, or runs on another host or as another user, and this node has "
        "no cluster secret");
  } else {
    require<AuthenticationError>(matches,
                                 "belongs to another job, or does not have this node's cluster secret");
  }
  if (side_ == Side::kNode0) link_.send(MessageType::kProof, pack(proof_by(side_)), kNoWait);
  done_ = true;
}

/// The HMAC covers the prover's side, so that a peer cannot reflect a proof back as its own.
Handshake::Token Handshake::proof_by(Side prover) const {
  const Token& theirs = their_nonce_.value();
  const Bytes covered = prover == side_ ? pack(prover, own_nonce_, theirs) : pack(prover, theirs, own_nonce_);
  Token proof{};
  require(HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
               reinterpret_cast<const unsigned char*>(covered.data()), covered.size(), proof.data(),
               nullptr) != nullptr,
          "OpenSSL cannot compute HMAC-SHA-256");
  return proof;
}

}  // namespace shunter
