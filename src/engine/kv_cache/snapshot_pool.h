#pragma once

#include <array>
#include <list>
#include <unordered_map>

#include "engine/kv_cache/prefix_index.h"

namespace shunter {

/// Is told of a snapshot that is worth keeping and is about to be lost. Its row stays as it is until the step
/// that is being planned runs.
using SnapshotListener = std::function<void(const CachedPage& last_page, int row)>;

/// The rows that hold snapshots, and the choice of the one to overwrite.
///
/// Conversations come back in turns, so once they outnumber the rows, evicting the least recently used would
/// drop each just before it is needed. Instead, those that have a place keep it for as long as they go on
/// coming back, and the others share the last eighth of the rows. With a host tier, an evicted snapshot is
/// not lost once its step has ended, so any of those gives way to a new one.
///
/// Steps run in order, so a later step may read or overwrite a row as soon as its writing is planned. Within
/// one step a row is either read or written.
class SnapshotPool {
 public:
  /// What a row is worth, from the least.
  enum class Tier : uint8_t {
    kFree,
    kSpare,   // It serves only a prompt that parts from a conversation before its end.
    kAnswer,  // The latest of a sequence that is still decoding, and will soon have a later one.
    kTrial,   // The end of a conversation, or a place where prompts part.
    kKept,    // The same, with a place of its own.
  };

  struct Snapshot {
    CachedPage last_page;  // Its prefix is 0 if no lookup can find the row.
    Tier tier = Tier::kFree;
    int64_t written_step = 0;
    bool is_shared = false;  // Several prompts go on from it, so no later turn makes it useless.
    bool was_resumed = false;
  };

  /// Rows are numbered from `first_row`, which is above 0. `step` is the number of the step that is being
  /// planned, and must outlive the pool. `report` may be null.
  SnapshotPool(int first_row, int rows, const int64_t& step, CacheReport* report);

  /// The row of `prefix`'s snapshot, or 0.
  [[nodiscard]] int find(PrefixId prefix) const;
  [[nodiscard]] const Snapshot& at(int row) const { return rows_[row - first_row_].snapshot; }

  /// Empties a row that is worth less than one of tier `wanted`, for this step or a later one to write.
  /// Returns 0 if there is none. A KV transfer does not wait for the steps in flight, so it gets no row of
  /// theirs.
  int claim(Tier wanted, bool is_for_transfer = false);
  /// Lets lookups find a claimed row, as a spare.
  void list(int row, const CachedPage& last_page, int64_t written_step);
  /// Counts as a use. kKept gives kTrial while every place is taken by a snapshot that is not stale.
  void set_tier(int row, Tier tier);
  void touch(int row);
  void share(int row) { row_at(row).snapshot.is_shared = true; }
  /// A sequence will resume from the row. It is pinned until `unpin`.
  void resume(int row);
  void pin(int row) { ++row_at(row).pins; }
  /// The step that is being planned may still read the row.
  void unpin(int row);
  /// Frees a row, and tells the listeners if it was worth keeping.
  void evict(int row);
  /// Frees a row without telling the listeners.
  void erase(int row);

  /// A prompt has matched the cache as far as `last_page`. This tells how long conversations pause.
  void note_return(const CachedPage& last_page);

  void add_eviction_listener(SnapshotListener listener) {
    eviction_listeners_.push_back(std::move(listener));
  }
  void add_overwrite_listener(std::function<void(int row)> listener) {
    overwrite_listeners_.push_back(std::move(listener));
  }

 private:
  struct Row {
    Snapshot snapshot;
    int64_t used_step = 0;
    int64_t busy_step = INT64_MIN;  // The last step that reads or writes it.
    int pins = 0;
    std::list<int>::iterator node;  // It is in its tier's list.
  };

  Row& row_at(int row) { return rows_[row - first_row_]; }
  std::list<int>& rows_of(Tier tier) { return tiers_[static_cast<size_t>(tier)]; }
  [[nodiscard]] bool has_host_tier() const { return !eviction_listeners_.empty(); }
  int choose_victim(Tier wanted, int64_t first_step);
  /// The tier's least recently used row that no step from `first_step` on uses, or 0.
  int oldest_idle(Tier tier, int64_t first_step);
  [[nodiscard]] bool is_stale(int row) const;
  void move(int row, Tier tier);

  const int64_t& step_;
  CacheReport* report_;
  int first_row_;
  std::vector<Row> rows_;
  std::array<std::list<int>, 5> tiers_;  // Each starts with its least recently used row.
  std::unordered_map<PrefixId, int> row_of_prefix_;
  std::pair<int64_t, size_t> spares_claimed_;  // The latest step that claimed a spare, and how many it has.
  double mean_pause_ = 0;                      // In steps. It is 0 until a conversation has come back.
  // The prefixes at which matches have ended lately. Only the first match of one is a conversation's return.
  std::array<PrefixId, 256> returned_{};
  std::vector<SnapshotListener> eviction_listeners_;
  std::vector<std::function<void(int)>> overwrite_listeners_;
};

}  // namespace shunter
