#pragma once

#include <array>

#include "engine/nodes/link.h"

namespace shunter {

/// The peer is not a node of this job. The message is a predicate, to which the catcher adds the peer's name.
class AuthenticationError : public Error {
 public:
  using Error::Error;
};

/// Mutual challenge-response authentication, which precedes every other message on a link.
///
/// The ends swap random nonces, and each answers with an HMAC-SHA-256 of both under the secret. Node 0
/// answers last, so that merely connecting to it yields nothing to test guesses against. An empty secret
/// proves nothing, so the other end must then be a process of the same user on this host.
class Handshake {
 public:
  enum class Side : uint8_t { kNode0, kJoining };

  /// `link` must outlive the Handshake.
  Handshake(Link& link, Side side, std::string secret);

  /// Handles the next message, if it arrives within `timeout`. Throws AuthenticationError, or Error if the
  /// link fails.
  void advance(Seconds timeout);
  /// Whether the other end has proved that it belongs to the job.
  [[nodiscard]] bool done() const { return done_; }

 private:
  using Token = std::array<unsigned char, 32>;

  void on_challenge(const Message& message);
  void on_proof(const Message& message);
  [[nodiscard]] Token proof_by(Side prover) const;

  Link& link_;
  Side side_;
  std::string secret_;
  Token own_nonce_{};
  std::optional<Token> their_nonce_;
  bool done_ = false;
};

}  // namespace shunter
