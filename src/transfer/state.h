#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "transfer/chain.h"
#include "transfer/hardware.h"
#include "transfer/wire.h"

// The records that the engine's parts share. Whatever changes in them is guarded by the engine's lock, except
// atomics and an operation that has not been submitted yet.
namespace shunter::transfer {

using Clock = std::chrono::steady_clock;
using NicSet = uint32_t;  ///< One bit a NIC.

struct Operation;
struct PeerState;

struct RegionState {
  uint64_t session = 0;  ///< Of the engine that made it.
  uint64_t number = 0;
  std::byte* data = nullptr;
  int64_t bytes = 0;
  bool on_gpu = false;
  bool staged = false;
  Bytes descriptor;
  Memory owned;  ///< If the memory is the engine's own.

  std::vector<std::unique_ptr<Registration>> registrations;  ///< By NIC. None if staged or closed.
  std::atomic<bool> retired = false;                         ///< No new piece may read it.
  int64_t held_pieces = 0;                                   ///< That read it.
  std::vector<PeerState*> holders;                           ///< Those who may think that it is valid.

  [[nodiscard]] Buffer buffer(int nic, int64_t offset, int64_t size) const {
    return {data + offset, size, registrations[nic]->local};
  }
};

struct ImportState {
  enum class Lease : uint8_t { kUnconfirmed, kAsked, kValid, kStale };

  uint64_t session = 0;  ///< Of the engine that imported it.
  PeerState* peer = nullptr;
  Peer peer_number{};
  uint64_t number = 0;
  int64_t bytes = 0;
  Bytes descriptor;
  std::vector<WriteRequest> templates;  ///< By NIC, for the region's first byte. None if it is staged.
  Lease lease = Lease::kUnconfirmed;
};

/// The part of an operation that goes to one peer and counts once there.
struct Job {
  static constexpr int kAnyNic = -1;

  Operation* operation = nullptr;
  ImportState* to = nullptr;
  int nic = kAnyNic;
  int64_t from_offset = 0;
  int64_t to_offset = 0;
  int64_t bytes = 0;  ///< Of all its pages.

  int64_t posted_bytes = 0;
  uint64_t sequence = 0;  ///< Among the peer's jobs.
  Job* next = nullptr;
  int pieces = 0;  ///< Posted and not finished.
  NicSet nics_used = 0;
  bool open = false;
  bool queued = false;
  bool owes_immediate = false;
};

struct GroupState {
  uint64_t session = 0;
  std::vector<std::shared_ptr<ImportState>> members;
  std::vector<Job> templates;  ///< By member.
};

struct Operation {
  enum class Kind : uint8_t { kWrite, kPagedWrite, kScatter, kBarrier, kExpect, kSend, kFence };

  Kind kind = Kind::kWrite;
  Callback done;
  Seconds timeout{};
  Clock::time_point deadline;
  Status status;
  PeerState* peer = nullptr;  ///< Null if there are several, or none.
  std::optional<uint32_t> immediate;

  std::shared_ptr<RegionState> source;
  std::shared_ptr<const void> target;  ///< Keeps the jobs' imports alive.
  std::vector<Job> jobs;
  size_t open_jobs = 0;
  std::vector<int32_t> from_pages;
  std::vector<int32_t> to_pages;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
  int64_t page_bytes = 0;

  int64_t count = 0;
  Flag flag;
  uint32_t flag_value = 0;
  Readers readers = Readers::kOwner;

  Bytes message;

  Operation* next = nullptr;
  uint32_t slot = 0;    ///< In the pool.
  size_t position = 0;  ///< Among the unfinished.
};

/// One work request that a NIC holds.
struct Piece {
  enum class Kind : uint8_t { kWrite, kSend, kReceive };
  static constexpr int kNoSlot = -1;

  Kind kind = Kind::kWrite;
  int nic = 0;
  PeerState* peer = nullptr;
  uint64_t epoch = 0;
  Job* job = nullptr;             ///< Dangles once the peer's epoch has moved on.
  RegionState* region = nullptr;  ///< What it reads, or for a receive fills. Null in a write that has ended.
  int64_t offset = 0;             ///< Of a message's buffer.
  int staging_slot = kNoSlot;
  Piece* next = nullptr;
};

/// A message that waits for a NIC.
struct Letter {
  Bytes bytes;
  NicSet nics = 0;  ///< That have yet to take it.
  bool is_hello = false;
  Letter* next = nullptr;
};

/// A peer's question that is answered once the jobs that were open when it came have ended.
struct Drain {
  uint64_t token = 0;
  uint64_t before_sequence = 0;
  int64_t open_jobs = 0;
};

struct PeerState {
  enum class Phase : uint8_t { kGreeting, kReady, kDropped };

  Peer number{};
  Address address;
  std::string label;  ///< Such as "rank 5 (tcp)".
  int nics = 0;       ///< As many as both sides have. NIC i talks to NIC i.
  std::atomic<int> operations = 0;

  Phase phase = Phase::kDropped;
  std::string failure;
  std::optional<Clock::time_point> drop_at;  ///< The end of the handshake's time, or shortly after a goodbye.
  bool leaving = false;
  bool stopped = false;  ///< It is known that none of its writes can land any more.
  uint64_t epoch = 0;    ///< Moves on whenever all that is in flight is given up.
  uint32_t our_generation = 0;
  uint32_t their_generation = 0;
  std::map<uint64_t, std::shared_ptr<ImportState>> imports;

  Chain<Job> jobs;  ///< That have something to post.
  uint64_t next_sequence = 0;
  int64_t open_jobs = 0;
  std::vector<Drain> drains;
  std::array<int, kMaxNics> pieces{};  ///< Writes of this epoch that each NIC holds.
  int64_t orphans = 0;                 ///< Writes of earlier epochs that the NICs still hold.
  int next_nic = 0;

  Chain<Letter> letters;
  int letters_in_flight = 0;
  bool scheduled = false;

  [[nodiscard]] NicSet all_nics() const { return (1U << nics) - 1; }
  [[nodiscard]] bool has_writes_in_flight() const {
    return orphans > 0 || std::ranges::any_of(pieces, [](int held) { return held > 0; });
  }
};

}  // namespace shunter::transfer
