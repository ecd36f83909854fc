// A pool whose evictions go to the host tier, which can store only what a finished step has written.

#include "engine/kv_cache/snapshot_pool.h"

#include <gtest/gtest.h>

#include <set>

#include "engine/common/capacity.h"

namespace shunter {
namespace {

TEST(SnapshotPool, WithAHostTierEveryPromptOfABurstKeepsItsSnapshot) {
  using Tier = SnapshotPool::Tier;
  constexpr int kPromptsInAStep = 3;
  int64_t step = 1;
  SnapshotPool pool(1, 16, step, nullptr);
  std::set<PrefixId> stored;
  pool.add_eviction_listener([&](const CachedPage& last_page, int row) {
    if (pool.at(row).written_step <= step - kStepsInFlight) stored.insert(last_page.prefix);
  });
  std::vector<PrefixId> prompt_ends;
  PrefixId last_prefix = 0;
  for (; step <= 20; ++step) {
    for (int prompt = 0; prompt < kPromptsInAStep; ++prompt) {
      const int row = pool.claim(Tier::kKept);
      ASSERT_NE(row, 0) << "step " << step;
      pool.list(row, {.prefix = prompt_ends.emplace_back(++last_prefix)}, step);
      pool.set_tier(row, Tier::kKept);
      while (const int spare = pool.claim(Tier::kSpare)) pool.list(spare, {.prefix = ++last_prefix}, step);
    }
  }
  for (const PrefixId prefix : prompt_ends)
    EXPECT_TRUE(stored.contains(prefix) || pool.find(prefix) != 0) << "prefix " << prefix;
}

}  // namespace
}  // namespace shunter
