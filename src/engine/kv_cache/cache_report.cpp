#include "engine/kv_cache/cache_report.h"

#include <algorithm>

namespace shunter {
namespace {

/// A longer bucket would save a router memory, but each change sends one whole.
constexpr int64_t kEntriesPerBucket = 16;
/// Bounds one answer to about 100 kB, and so the time for which a reader holds up the engine loop.
constexpr size_t kMostChangedBuckets = 1024;

uint32_t fingerprint_of(PageHash hash, CacheReport::Kind kind) {
  const auto high = static_cast<uint32_t>(hash >> 32U);
  return kind == CacheReport::Kind::kPage ? high : ~high;
}

}  // namespace

CacheReport::CacheReport(int64_t entries) : buckets_(entries / kEntriesPerBucket + 1) {}

void CacheReport::add(PageHash hash, Kind kind) {
  const auto bucket = static_cast<uint32_t>(hash % buckets_.size());
  const std::scoped_lock lock(mutex_);
  buckets_[bucket].fingerprints.push_back(fingerprint_of(hash, kind));
  pages_ += kind == Kind::kPage ? 1 : 0;
  mark_changed(bucket);
}

void CacheReport::remove(PageHash hash, Kind kind) {
  const auto bucket = static_cast<uint32_t>(hash % buckets_.size());
  const std::scoped_lock lock(mutex_);
  std::vector<uint32_t>& fingerprints = buckets_[bucket].fingerprints;
  const auto found = std::ranges::find(fingerprints, fingerprint_of(hash, kind));
  if (found == fingerprints.end()) return;
  fingerprints.erase(found);
  pages_ -= kind == Kind::kPage ? 1 : 0;
  mark_changed(bucket);
}

void CacheReport::mark_changed(uint32_t bucket) {
  std::optional<Versions::iterator>& last_change = buckets_[bucket].last_change;
  if (last_change) versions_.erase(*last_change);
  last_change = versions_.emplace_hint(versions_.end(), ++version_, bucket);
}

CacheChanges CacheReport::changes(uint64_t since) const {
  const std::scoped_lock lock(mutex_);
  CacheChanges changes{.version = since, .bucket_count = std::ssize(buckets_), .pages = pages_};
  auto next = versions_.upper_bound(since);
  for (; next != versions_.end() && changes.buckets.size() < kMostChangedBuckets; ++next) {
    changes.version = next->first;
    changes.buckets.emplace_back(next->second, buckets_[next->second].fingerprints);
  }
  changes.has_more = next != versions_.end();
  return changes;
}

}  // namespace shunter
