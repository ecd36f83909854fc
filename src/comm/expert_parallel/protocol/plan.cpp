#include "comm/expert_parallel/protocol/plan.h"

namespace shunter::comm {
namespace {

HeapLayout heap_layout_of(const Plan& p) {
  const int relayed_links = p.relays ? p.links : 0;
  HeapLayout heap{};
  Cursor cursor;
  cursor.place(heap.signals, static_cast<int>(Signal::kNone) * p.node_size);
  cursor.place(heap.report, 1);
  cursor.place(heap.spans, p.padded_experts());
  cursor.place(heap.state, 1);
  cursor.place(heap.waited_ns, 1);
  cursor.place(heap.heaps, p.node_size);
  cursor.place(heap.wires, p.node_size);
  cursor.place(heap.masked, p.ranks);
  cursor.place(heap.choices, p.max_tokens * p.top_k);
  cursor.place(heap.counts, p.padded_experts());
  cursor.place(heap.return_rows, p.padded_experts());
  cursor.place(heap.link_records, int64_t{p.chunks} * p.links);
  cursor.place(heap.arrived, p.ranks);
  cursor.place(heap.returns, p.links);
  cursor.place(heap.node_rows, (1 + relayed_links) * p.node_experts());
  cursor.place(heap.relayed, int64_t{p.chunks} * relayed_links * p.chunk_tokens * p.top_k);
  cursor.place(heap.relayed_before, int64_t{p.chunks} * (relayed_links + 1));
  cursor.place(heap.nan_row, p.result_bytes);
  cursor.place(heap.parcels, p.slots * p.parcel_bytes);
  cursor.place(heap.shares, p.replicas > 1 ? int64_t{p.max_tokens} * p.result_bytes : 0);
  cursor.place(heap.results, int64_t{p.max_rows} * p.result_bytes);
  heap.bytes = cursor.end;
  return heap;
}

WireLayout wire_layout_of(const Plan& p) {
  WireLayout wire{};
  if (p.links == 0) return wire;
  Cursor cursor;
  cursor.place(wire.parcels_out, p.parcel_offset(p.links, 0));
  cursor.place(wire.results_out, p.result_offset(p.links, 0));
  cursor.place(wire.parcels_in, p.parcel_offset(p.links, 0));
  cursor.place(wire.results_in,
               p.relays ? p.result_offset(p.links, 0) : int64_t{p.max_tokens} * p.top_k * p.result_bytes);
  wire.bytes = cursor.end;
  return wire;
}

BoardLayout board_layout_of(const Plan& p) {
  BoardLayout board{};
  Cursor cursor;
  cursor.place(board.status, 1);
  cursor.place(board.counts, p.local_experts);
  cursor.place(board.posts, BoardLayout::kPosts);
  cursor.place(board.writes, BoardLayout::kPosts * p.links);
  board.bytes = cursor.end;
  return board;
}

}  // namespace

Plan plan_for(const Geometry& geometry, const ExchangeOptions& options) {
  Plan plan{geometry};
  plan.timeline_steps = options.timeline_steps;
  plan.stages_in_step = 6 * plan.chunks + 7;
  plan.timeout_ns = nanoseconds(options.timeout);
  plan.heap_layout = heap_layout_of(plan);
  plan.wire_layout = wire_layout_of(plan);
  plan.board_layout = board_layout_of(plan);
  return plan;
}

}  // namespace shunter::comm
