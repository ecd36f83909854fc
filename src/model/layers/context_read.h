#pragma once

#include <cstdint>

namespace shunter {

/// One way in which an attention block reads its context, as the planner and the benchmarks' floors count it.
/// The figures are for this rank.
struct ContextRead {
  int64_t entry_bytes = 0;
  int64_t macs_per_pair = 0;  // Multiply-adds, over all heads, for one query token and one entry.
  // The same in a form that only prefill has, and that must take every entry. 0 if there is none.
  int64_t expanded_macs_per_pair = 0;
  int64_t tokens_per_entry = 1;
  int64_t most_entries = 0;   // A token reads no more: a window's size, or a top k. 0 means all.
  int64_t skipped_up_to = 0;  // With no more entries than this, a token reads none, as an indexer does.
  bool multiplies_in_fp8 = false;
};

}  // namespace shunter
