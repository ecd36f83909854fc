#include "engine/kv_cache/cache_report.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

namespace shunter {
namespace {

/// What a router keeps.
struct ReportCopy {
  uint64_t version = 0;
  std::map<uint32_t, std::vector<uint32_t>> buckets;

  /// Returns whether there is more to read.
  bool read(const CacheReport& report) {
    const CacheChanges changes = report.changes(version);
    EXPECT_LE(changes.buckets.size(), 1024U);
    version = changes.version;
    for (const auto& [index, fingerprints] : changes.buckets) buckets[index] = fingerprints;
    return changes.has_more;
  }
};

TEST(CacheReport, EveryReaderEndsWithTheWholeTableWhenEverItReads) {
  using Kind = CacheReport::Kind;
  std::mt19937_64 random(1);
  CacheReport report(40'000);
  std::vector<std::pair<PageHash, Kind>> held;
  ReportCopy steady;
  ReportCopy behind;
  for (int change = 0; change < 20'000; ++change) {
    if (held.empty() || random() % 3 > 0) {
      // A second tier or DP rank often has the same page.
      const PageHash hash = !held.empty() && random() % 4 == 0 ? held.back().first : random();
      held.emplace_back(hash, random() % 8 == 0 ? Kind::kSnapshot : Kind::kPage);
      report.add(hash, held.back().second);
    } else {
      std::swap(held[random() % held.size()], held.back());
      report.remove(held.back().first, held.back().second);
      held.pop_back();
    }
    if (change % 50 == 0) steady.read(report);
    if (change % 6000 == 0) behind.read(report);
  }

  const CacheChanges table = report.changes(UINT64_MAX);
  EXPECT_TRUE(table.buckets.empty());
  EXPECT_EQ(table.pages, std::ranges::count(held, Kind::kPage, &std::pair<PageHash, Kind>::second));
  std::multiset<std::pair<uint32_t, uint32_t>> expected;
  for (const auto& [hash, kind] : held)
    expected.emplace(hash % table.bucket_count, (kind == Kind::kPage ? hash : ~hash) >> 32U);
  for (ReportCopy reader : {steady, behind, ReportCopy{}}) {
    while (reader.read(report)) {
    }
    std::multiset<std::pair<uint32_t, uint32_t>> copied;
    for (const auto& [index, fingerprints] : reader.buckets) {
      for (const uint32_t fingerprint : fingerprints) copied.emplace(index, fingerprint);
    }
    EXPECT_EQ(copied, expected);
  }
}

}  // namespace
}  // namespace shunter
