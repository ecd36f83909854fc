#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "engine/kv_cache/hashed_tokens.h"
#include "shunter/engine.h"

namespace shunter {

/// The pages and snapshots that an engine could reuse, in the form in which routers copy them. Any thread may
/// call it.
///
/// It is a multiset, so each tier and each DP rank lists its own entries without regard to the others'. A
/// reader that has seen one version gets the buckets that have changed since, whole. So nothing is kept for
/// any reader, and one that is new or far behind needs no other path. CacheChanges describes the buckets.
class CacheReport {
 public:
  enum class Kind : uint8_t { kPage, kSnapshot };

  /// `entries` is about the most that it will hold. More only make the buckets longer.
  explicit CacheReport(int64_t entries);

  /// A snapshot goes by the hash of the page at whose end it was taken.
  void add(PageHash hash, Kind kind);
  /// Takes out one earlier `add`.
  void remove(PageHash hash, Kind kind);

  /// See `Engine::cache_changes`.
  [[nodiscard]] CacheChanges changes(uint64_t since) const;

 private:
  using Versions = std::map<uint64_t, uint32_t>;  // The values index `buckets_`.
  struct Bucket {
    std::vector<uint32_t> fingerprints;
    std::optional<Versions::iterator> last_change;
  };

  void mark_changed(uint32_t bucket);

  mutable std::mutex mutex_;
  std::vector<Bucket> buckets_;
  Versions versions_;
  uint64_t version_ = 0;
  int64_t pages_ = 0;
};

}  // namespace shunter
