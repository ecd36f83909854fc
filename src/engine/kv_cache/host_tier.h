#pragma once

#include <list>
#include <map>

#include "engine/kv_cache/copy_job.h"
#include "engine/kv_cache/prefix_tree.h"

namespace shunter {

/// A page or a snapshot in host memory.
struct HostEntry {
  PrefixNode* node;  // It is null once the entry is dropped, while copies still use its blocks.
  bool is_state;
  bool is_spare;  // A device has it too, or a later snapshot has taken its place.
  std::vector<int32_t> blocks;
  int copies = 0;    // The jobs that use it.
  CopyId store = 0;  // The job that is filling it. Nothing may load it until this is 0.
  std::list<HostEntry>::iterator place;
};

/// Keeps the books of one pool of the host tier, for all DP ranks that share it: what its blocks hold, and
/// the copies that are under way. It touches no memory and no thread.
///
/// To make room it replaces spare entries first, and then the least recently used. It replaces none that a
/// copy uses, and lets nothing load an entry until every rank has stored its part.
class HostTier {
 public:
  /// What a store may replace.
  enum class Room : uint8_t { kBlank, kSpare, kAny };

  struct Store {
    int dp_rank;
    bool is_state;
    int32_t source;  // A page, or a row of state.
    CopyId after;    // The last job that used the source.
    Room room;
    bool is_spare;
  };

  /// `report` may be null.
  HostTier(const HostTierShape& shape, bool matches_next_token,
           std::shared_ptr<CacheReport> report = nullptr);

  [[nodiscard]] const HostTierShape& shape() const { return shape_; }
  [[nodiscard]] PrefixTree& tree() { return tree_; }
  [[nodiscard]] const PoolSize& size() const { return size_; }
  void resize(PoolSize size);

  /// Starts to store the page or the state of `node`, which has no such entry. Returns 0 if there is no room.
  CopyId store(PrefixNode& node, const Store& store);
  /// Keeps `entries` from being replaced. The caller must pass them to `load` next.
  void pin(std::span<HostEntry* const> entries);
  /// Gives `job` its id, and starts it.
  CopyId load(int dp_rank, CopyJob job, std::vector<HostEntry*> pinned);
  /// Has an open job pass the others, since a request waits for it. A new load then goes layer by layer.
  void hurry(CopyId id);
  void finish(CopyId id);
  [[nodiscard]] bool is_open(CopyId id) const { return id != 0 && jobs_.contains(id); }
  [[nodiscard]] bool is_open_load(CopyId id) const { return is_open(id) && jobs_.at(id).is_load; }
  [[nodiscard]] bool has_open_jobs() const { return !jobs_.empty(); }
  /// Appends the jobs that were started since the last call. The caller must send them before the next step.
  void take_commands(std::vector<CopyCommand>& commands);

  /// Counts as a use.
  void touch(HostEntry& entry, bool is_spare);
  /// Forgets what the host has of `node`, which the caller holds.
  void drop(PrefixNode& node);
  void clear();

  /// The caller adds what it looked for and found.
  OffloadStats& totals() { return totals_; }
  void add_stats(OffloadStats& sum) const;

 private:
  struct OpenJob {
    int dp_rank = 0;
    bool is_load = false;
    bool is_urgent = false;
    std::vector<HostEntry*> entries;
  };

  [[nodiscard]] int64_t blank_blocks() const { return size_.ready - next_block_ + std::ssize(free_blocks_); }
  [[nodiscard]] int64_t bytes_of(const HostEntry& entry) const {
    return std::ssize(entry.blocks) * shape_.block_bytes;
  }
  bool make_room(int blocks, Room room);
  /// The job that takes one more page or snapshot.
  CopyJob& store_job(const Store& store);
  std::list<HostEntry>& list_of(const HostEntry& entry);
  void drop(HostEntry& entry);
  void erase(HostEntry& entry);

  HostTierShape shape_;
  PrefixTree tree_;
  std::shared_ptr<CacheReport> report_;
  PoolSize size_;
  int32_t next_block_ = 0;  // This block and those after it have never been used.
  std::vector<int32_t> free_blocks_;
  // Each entry is in one of these. The first two start with the one to replace next.
  std::list<HostEntry> spare_;
  std::list<HostEntry> kept_;
  std::list<HostEntry> busy_;
  CopyId last_job_ = 0;
  std::unordered_map<CopyId, OpenJob> jobs_;
  std::map<int, CopyCommand> commands_;  // By DP rank.
  OffloadStats totals_;
};

}  // namespace shunter
