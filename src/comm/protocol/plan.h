#pragma once

#include <cstddef>

#include "comm/protocol/geometry.h"
#include "comm/protocol/layout.h"
#include "comm/protocol/records.h"

namespace shunter::comm {

/// Device memory that the node's ranks map. Of another rank's, they write only the signals.
struct HeapLayout {
  At<uint64_t> signals;  // [Signal, node_size]
  At<Report> report;
  At<Span> spans;         // [L, R]
  At<std::byte> parcels;  // [slots]: all of this rank's tokens
  At<std::byte> results;  // [max_rows]
  At<std::byte> shares;   // [max_tokens]: this replica's part of combine's output
  At<State> state;        // From here on, only its own rank looks.
  At<int64_t> waited_ns;
  At<std::byte*> heaps;        // [node_size]
  At<std::byte*> wires;        // [node_size]
  At<int32_t> masked;          // [R]
  At<Choice> choices;          // [max_tokens, K]
  At<int32_t> counts;          // [padded experts]: of this rank's tokens
  At<int32_t> return_rows;     // [padded experts]: where a remote expert's results start in the inbox
  At<int32_t> link_records;    // [chunks, links]
  At<int32_t> arrived;         // [R]: the records in each source's current parcel
  At<LinkReturn> returns;      // [links]
  At<int32_t> node_rows;       // [this rank and those it relays for, node's experts]: their first results
  At<Choice> relayed;          // [chunks, links, chunk_tokens, K]
  At<int32_t> relayed_before;  // [chunks, links + 1]: running sums of the records
  At<std::byte> nan_row;       // Read in place of a result that was never computed.
  int64_t bytes;
};

/// Memory that the NICs reach.
struct WireLayout {
  At<std::byte> parcels_out;  // [links, slots]
  At<std::byte> results_out;  // [links, slots, link_rows]
  At<std::byte> parcels_in;   // [links, slots]
  At<std::byte> results_in;   // [links, slots, link_rows] from relays, or else [max_tokens * K] by expert
  int64_t bytes;
};

/// Host memory that the device writes.
struct BoardLayout {
  /// Peers wait for these posts and the device waits for peers, so it is never more than five ahead of the
  /// proxy.
  static constexpr int kPosts = 8;

  At<Status> status;
  At<int32_t> counts;    // [L]
  At<Post> posts;        // [kPosts]
  At<LinkWrite> writes;  // [kPosts, links]
  int64_t bytes;
};

/// All that a stage needs to know. It does not change, so a graph can hold it.
struct Plan : Geometry {
  HeapLayout heap_layout;
  WireLayout wire_layout;
  BoardLayout board_layout;
  int timeline_steps;
  int stages_in_step;
  int64_t timeout_ns;

  std::byte* heap;
  std::byte* wire;
  std::byte* board;
  Stamp* stamps;  ///< [timeline_steps, stages_in_step]
  int64_t* wait_counter;
  uint32_t* doorbell;        ///< Counts the posts.
  const uint64_t* arrivals;  ///< From the proxy: the last round of each [Phase, slot, link], then an alarm.

  template <typename T>
  SHUNTER_HOST_DEVICE T* own(At<T> HeapLayout::*array) const {
    return (heap_layout.*array).in(heap);
  }
  template <typename T>
  SHUNTER_HOST_DEVICE T* of_mate(int mate, At<T> HeapLayout::*array) const {
    return (heap_layout.*array).in(own(&HeapLayout::heaps)[mate]);
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE State& state() const { return *own(&HeapLayout::state); }
  [[nodiscard]] SHUNTER_HOST_DEVICE Status& status() const { return *board_layout.status.in(board); }
  [[nodiscard]] SHUNTER_HOST_DEVICE bool is_masked(int other) const {
    return own(&HeapLayout::masked)[other] != 0;
  }

  [[nodiscard]] SHUNTER_HOST_DEVICE int signal_word(Signal signal, int from_mate) const {
    return static_cast<int>(signal) * node_size + from_mate;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int slot_of(int chunk) const { return chunk % slots; }
  [[nodiscard]] SHUNTER_HOST_DEVICE int arrival_word(Phase phase, int slot, int link) const {
    return (static_cast<int>(phase) * slots + slot) * links + link;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int alarm_word() const { return arrival_word(Phase::kNone, 0, 0); }

  // Bytes into the wire's arrays.
  [[nodiscard]] SHUNTER_HOST_DEVICE int64_t parcel_offset(int link, int slot) const {
    return (link * slots + slot) * parcel_bytes;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int64_t result_offset(int link, int slot, int row = 0) const {
    return (int64_t{link * slots + slot} * link_rows + row) * result_bytes;
  }

  [[nodiscard]] SHUNTER_HOST_DEVICE std::byte* parcel_for_node(int chunk) const {
    return own(&HeapLayout::parcels) + slot_of(chunk) * parcel_bytes;
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE std::byte* parcel_for_link(int link, int chunk) const {
    return wire_layout.parcels_out.in(wire) + parcel_offset(link, slot_of(chunk));
  }
  /// In the source's own heap, in this rank's inbox, or in that of the mate that relays for the source.
  [[nodiscard]] SHUNTER_HOST_DEVICE const std::byte* parcel_from(int source, int chunk) const {
    const int via = source % node_size;
    if (in_node(source)) return of_mate(via, &HeapLayout::parcels) + slot_of(chunk) * parcel_bytes;
    std::byte* inbox = relays ? own(&HeapLayout::wires)[via] : wire;
    return wire_layout.parcels_in.in(inbox) + parcel_offset(link_to(source), slot_of(chunk));
  }
  [[nodiscard]] SHUNTER_HOST_DEVICE int64_t record_offset(int record) const {
    return records_at + int64_t{record} * record_bytes;
  }
};

/// Everything but the pointers.
Plan plan_for(const Geometry& geometry, const ExchangeOptions& options);

}  // namespace shunter::comm
