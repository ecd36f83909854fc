#pragma once

#include "base/integers.h"
#include "device/peer_memory.h"

// What a prefiller's rank and a decoder's rank tell each other, so that the first can map the second's cache.
namespace shunter {

/// It goes with a claim.
struct MapRequest {
  uint64_t writer = 0;  // A random number that names the rank and its DescriptorInbox. 0 asks for nothing.
  int64_t on_gpu = 0;
  /// A small allocation that the rank keeps while it can write, so the driver frees it when the process ends.
  /// It is all zeros if the rank has no fabric handles.
  FabricHandle sentinel{};
};

/// The parts of a decoder's shared allocation, as offsets. The KV cache comes first.
struct SharedLayout {
  static constexpr int64_t kMostWriters = 1 << 14;  // Prefiller ranks in the decoder's lifetime.
  static constexpr int64_t kWriterBytes = kPageWriteParts * sizeof(uint64_t);

  int64_t cache_bytes = 0;
  int64_t slots = 0;

  /// A random word, by which a prefiller checks that it has mapped the right memory.
  [[nodiscard]] int64_t identity() const { return round_up(cache_bytes, kWriterBytes); }
  /// A prefiller rank's `PageWrite::writing`.
  [[nodiscard]] int64_t writing(int64_t writer) const { return identity() + (1 + writer) * kWriterBytes; }
  /// A sequence slot's `PageWrite::revoked`.
  [[nodiscard]] int64_t revoked(int64_t slot) const { return writing(kMostWriters) + slot * int64_t{8}; }
  [[nodiscard]] int64_t bytes() const { return revoked(slots); }
};

/// It goes with a grant.
struct MapOffer {
  uint64_t identity = 0;
  SharedLayout layout;
  int64_t on_fabric = 0;  // Otherwise a descriptor has been sent to the writer's inbox.
  FabricHandle fabric{};
  int64_t writer_index = 0;
  int64_t slot = 0;
  uint64_t ticket = 0;  // It rises with each of the decoder's transfers.
};

inline uint64_t* word_at(void* memory, int64_t offset) {
  return reinterpret_cast<uint64_t*>(static_cast<std::byte*>(memory) + offset);
}

}  // namespace shunter
