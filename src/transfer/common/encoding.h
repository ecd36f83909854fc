#pragma once

#include <cstdint>

#include "shunter/transfer_types.h"

// Little-endian serialisation, for whatever goes to a peer.
namespace shunter::transfer {

/// Appends fields to `out`, which it clears first.
class Encoder {
 public:
  explicit Encoder(Bytes& out) : out_(out) { out.clear(); }

  Encoder& number(uint64_t value, int bytes = 8);
  /// Appends the length, which must be below 65,536, and then the bytes.
  Encoder& blob(ByteView bytes);
  /// Appends the checksum of all that has been encoded.
  void seal();

 private:
  Bytes& out_;
};

/// Reads fields back. It throws InvalidInput if the bytes run out.
class Decoder {
 public:
  /// `what` names the record in errors.
  Decoder(ByteView bytes, const char* what) : rest_(bytes), what_(what) {}

  uint64_t number(int bytes = 8);
  ByteView blob();
  [[nodiscard]] bool empty() const { return rest_.empty(); }
  void expect_end() const;

 private:
  ByteView take(size_t bytes);

  ByteView rest_;
  const char* what_;
};

/// This is FNV-1a, which any change to a single byte alters. It finds accidents and authenticates nothing.
uint64_t checksum(ByteView bytes);

/// Returns 64 bits from std::random_device, for identities that must differ between processes.
uint64_t random_word();

}  // namespace shunter::transfer
