#include "engine/kv_cache/kv_cache_manager.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "base/check.h"

namespace shunter {
namespace {

/// Makes one full page of each of `fillers`, and one token more.
HashedTokens pages_of(const std::vector<int32_t>& fillers, const std::string& salt = "", int32_t last = 0) {
  std::vector<int32_t> tokens;
  for (const int32_t filler : fillers) tokens.insert(tokens.end(), kPageTokens, filler);
  tokens.push_back(last);
  return HashedTokens(tokens, salt);
}

/// Runs a sequence in one step, and returns how many pages it reused.
int pass_through(KvCacheManager& cache, TokenView text) {
  KvAllocation allocation = cache.allocate(text).value();
  const int reused = allocation.reused_pages;
  cache.commit(allocation, text, text.size());
  cache.plan_snapshots(allocation, text, reused * kPageTokens, text.size());
  cache.advance_step();
  cache.free(allocation);
  return reused;
}

int pass_through(KvCacheManager& cache, const HashedTokens& text) { return pass_through(cache, text.view()); }

TEST(HashedTokens, AppendingGivesTheHashesOfTheWholeText) {
  const HashedTokens whole = pages_of({1, 1, 2}, "a");
  HashedTokens grown(std::vector<int32_t>(), "a");
  for (const int32_t token : whole.tokens()) grown.append(token);
  EXPECT_EQ(grown.page_hashes(), whole.page_hashes());

  std::set<PageHash> distinct;
  for (const HashedTokens& text : {whole, pages_of({1, 1, 2}, "b"), pages_of({2, 1, 2}, "a")})
    distinct.insert(text.page_hashes().begin(), text.page_hashes().end());
  EXPECT_EQ(distinct.size(), 9);
}

TEST(KvCacheManager, ReusesAPageOnlyAfterTheSamePrefix) {
  KvCacheManager cache({.sequences = 1, .pages = 16}, {});
  EXPECT_EQ(pass_through(cache, pages_of({1, 2, 3})), 0);
  EXPECT_EQ(pass_through(cache, pages_of({1, 2, 3})), 3);
  EXPECT_EQ(pass_through(cache, pages_of({1, 3})), 1);
  EXPECT_EQ(pass_through(cache, pages_of({2, 3})), 0);
  std::vector<int32_t> nearly = pages_of({1, 2}).tokens();
  nearly[2 * kPageTokens - 1] = 9;
  EXPECT_EQ(pass_through(cache, HashedTokens(nearly)), 1);
}

TEST(KvCacheManager, ReusesAPageOnlyUnderTheSameSalt) {
  KvCacheManager cache({.sequences = 1, .pages = 16}, {});
  for (const int reused : {0, 2}) {
    for (const char* salt : {"", "a", "b"})
      EXPECT_EQ(pass_through(cache, pages_of({1, 2}, salt)), reused) << salt;
  }
}

TEST(KvCacheManager, AHashCollisionSharesNothing) {
  KvCacheManager cache({.sequences = 1, .pages = 16}, {});
  const HashedTokens cached = pages_of({1}, "a");
  pass_through(cache, cached);
  std::vector<int32_t> other = cached.tokens();
  other[0] = 2;
  for (const int reused : {0, 1}) {
    EXPECT_EQ(pass_through(cache, TokenView{other, "a", cached.page_hashes()}), reused);
    EXPECT_EQ(pass_through(cache, TokenView{cached.tokens(), "b", cached.page_hashes()}), reused);
  }
}

TEST(KvCacheManager, WithDraftsTheTokenAfterAPageMustMatchToo) {
  KvCacheManager cache({.sequences = 1, .pages = 16, .drafts = 1}, {});
  pass_through(cache, pages_of({1, 2}, "", 5));
  EXPECT_EQ(pass_through(cache, pages_of({1, 2}, "", 6)), 1);
  EXPECT_EQ(pass_through(cache, pages_of({1, 2}, "", 5)), 2);
}

TEST(KvCacheManager, WithdrawsWhatASequenceComputedButNotWhatItReused) {
  KvCacheManager cache({.sequences = 1, .pages = 16}, {});
  pass_through(cache, pages_of({1}));
  const HashedTokens text = pages_of({1, 2, 3});
  KvAllocation allocation = cache.allocate(text.view()).value();
  cache.commit(allocation, text.view(), 2 * kPageTokens);
  EXPECT_EQ(cache.find_cached_prefix(text.view()).tokens, 2 * kPageTokens);
  cache.withdraw(allocation);
  cache.commit(allocation, text.view(), 3 * kPageTokens);
  cache.free(allocation);
  EXPECT_EQ(pass_through(cache, text), 1);
}

TEST(KvCacheManager, LeavesTheLastTokenToBeComputed) {
  KvCacheManager cache({.sequences = 1, .pages = 4}, {});
  const HashedTokens two_pages(std::vector<int32_t>(size_t{2} * kPageTokens, 7));
  pass_through(cache, two_pages);
  EXPECT_EQ(pass_through(cache, two_pages), 1);
}

TEST(KvCacheManager, EvictsTheLeastRecentlyUsedSequenceFromItsEnd) {
  KvCacheManager cache({.sequences = 1, .pages = 5}, {});
  pass_through(cache, pages_of({1, 2}));
  pass_through(cache, pages_of({3, 4}));
  pass_through(cache, pages_of({1, 2}));
  pass_through(cache, pages_of({5}));
  EXPECT_EQ(pass_through(cache, pages_of({1, 2})), 2);
  EXPECT_EQ(pass_through(cache, pages_of({3, 4})), 1);
}

TEST(KvCacheManager, ReusesNothingIfToldNotTo) {
  KvCacheManager cache({.sequences = 1, .pages = 4}, {.prefix_caching = false});
  pass_through(cache, pages_of({1, 2}));
  EXPECT_EQ(pass_through(cache, pages_of({1, 2})), 0);
}

TEST(KvCacheManager, AnEvictedPrefixGivesUpItsSnapshotBeforeALiveOne) {
  KvCacheManager cache({.sequences = 2, .pages = 4, .recurrent = true, .snapshots = 2}, {});
  const HashedTokens oldest = pages_of({1});
  pass_through(cache, oldest);
  KvAllocation holder = cache.allocate(oldest.view()).value();
  cache.advance_step();
  pass_through(cache, pages_of({2}));
  pass_through(cache, pages_of({3}));  // It takes the page of {2}, because `holder` keeps the other two.
  cache.free(holder);
  EXPECT_EQ(cache.find_cached_prefix(oldest.view()).tokens, kPageTokens);
  EXPECT_EQ(cache.find_cached_prefix(pages_of({3}).view()).tokens, kPageTokens);
}

/// Allocates, grows, withdraws and frees at random, beside a model of what each page and snapshot holds.
class CacheTrial {
 public:
  CacheTrial(int seed, bool recurrent)
      : random_(seed),
        cache_({.sequences = kSlots, .pages = kPages, .recurrent = recurrent, .snapshots = recurrent ? 4 : 0},
               {}) {
    cache_.add_eviction_listener([this](const CachedPage& evicted) {
      require(!held_pages().contains(evicted.page), "a page in use was evicted");
      require(listed_.erase(evicted.page) == 1, "an eviction names a page that was not cached");
      ++evictions;
    });
  }

  void run() {
    for (int turn = 0; turn < 400; ++turn) {
      std::optional<KvAllocation>& allocation = allocations_[random_() % allocations_.size()];
      if (!allocation) {
        start(allocation);
      } else if (random_() % 4 == 0) {
        grow(*allocation);
      } else {
        if (random_() % 8 == 0) withdraw(*allocation);
        cache_.free(*allocation);
        allocation.reset();
      }
      if (random_() % 2 == 0) cache_.advance_step();
      require(cache_.pages_in_use() == std::ssize(held_pages()), "pages have leaked");
    }
    for (std::optional<KvAllocation>& allocation : allocations_) {
      if (allocation) cache_.free(*allocation);
      allocation.reset();
    }
    require(cache_.allocate(pages_of(std::vector(kPages - 1, 9)).view()).has_value(), "the cache has shrunk");
    require(listed_.empty(), "a cached page was overwritten unreported");
  }

  int reused_pages = 0;
  int evictions = 0;

 private:
  static constexpr int kSlots = 4;
  static constexpr int kPages = 12;

  [[nodiscard]] std::set<int32_t> held_pages() const {
    std::set<int32_t> held;
    for (const std::optional<KvAllocation>& allocation : allocations_) {
      if (allocation) held.insert(allocation->pages.begin(), allocation->pages.end());
    }
    return held;
  }

  void start(std::optional<KvAllocation>& allocation) {
    const std::string salt = random_() % 4 == 0 ? "a" : "b";
    std::vector<int32_t> fillers(random_() % 5);
    std::vector<std::string> prefixes{salt};  // Entry n spells the salt and the first n pages.
    for (int32_t& filler : fillers) {
      filler = static_cast<int32_t>(random_() % 2);
      prefixes.push_back(text(prefixes.back(), filler));
    }
    const HashedTokens tokens = pages_of(fillers, salt);
    const std::set<int32_t> held = held_pages();
    std::set<int> slots;
    for (const std::optional<KvAllocation>& other : allocations_) {
      if (other) slots.insert(other->slot);
    }

    const int expected = cache_.find_cached_prefix(tokens.view()).tokens / kPageTokens;
    allocation = cache_.allocate(tokens.view());
    if (!allocation)
      return require(slots.size() == kSlots || held.size() + prefixes.size() > kPages, "there was room");
    require(allocation->slot < kSlots && !slots.contains(allocation->slot), "two sequences share a slot");
    require(allocation->reused_pages == expected, "the lookup and the allocation disagree");
    for (int index = 0; index < std::ssize(allocation->pages); ++index) {
      const int32_t page = allocation->pages[index];
      if (index >= expected) {
        require_blank(page, held);
      } else {
        require(listed_.contains(page) && listed_.at(page) == prefixes[index + 1],
                "a page of another text is reused");
      }
    }
    reused_pages += expected;
    commit(*allocation, tokens.view(), prefixes);
  }

  void commit(KvAllocation& allocation, TokenView tokens, const std::vector<std::string>& prefixes) {
    const int reused = allocation.reused_pages;
    for (int index = reused; index + 1 < std::ssize(prefixes); ++index) {
      // A page gets listed unless an equal one is, and then its prefix keeps the older id.
      cache_.commit(allocation, tokens, (index + 1) * kPageTokens);
      if (known_prefixes_.insert(allocation.committed_prefix).second)
        listed_[allocation.pages[index]] = prefixes[index + 1];
    }
    const Snapshots snapshots =
        cache_.plan_snapshots(allocation, tokens, reused * kPageTokens, tokens.size());
    if (cache_.needs_snapshots() && reused > 0)
      require(snapshots_[snapshots.from_row] == prefixes[reused], "the state of another text is resumed");
    for (const SnapshotTarget& to : snapshots.to) {
      if (to.row != 0) snapshots_[to.row] = prefixes.at(to.length / kPageTokens);
    }
  }

  void grow(KvAllocation& allocation) {
    const std::set<int32_t> held = held_pages();
    const bool grew = cache_.grow(allocation, static_cast<int>(allocation.pages.size()) * kPageTokens + 1);
    require(grew == (held.size() < kPages), "growing fails only when every page is held");
    if (grew) require_blank(allocation.pages.back(), held);
  }

  void withdraw(KvAllocation& allocation) {
    cache_.withdraw(allocation);
    for (const int32_t page : std::span(allocation.pages).subspan(allocation.reused_pages))
      listed_.erase(page);
  }

  void require_blank(int32_t page, const std::set<int32_t>& held) const {
    require(!held.contains(page), "a page in use is overwritten");
    require(!listed_.contains(page), "a cached page is overwritten unreported");
  }

  std::mt19937 random_;
  KvCacheManager cache_;
  std::array<std::optional<KvAllocation>, kSlots + 1> allocations_;
  std::map<int32_t, std::string> listed_;  // It gives the prefix that each cached page ends.
  std::map<int, std::string> snapshots_;
  std::set<PrefixId> known_prefixes_;
};

TEST(KvCacheManager, NoPageIsLeakedOrSharedWronglyAndEveryEvictionIsReported) {
  for (const bool recurrent : {false, true}) {
    int reused_pages = 0;
    int evictions = 0;
    for (int seed = 0; seed < 25; ++seed) {
      CacheTrial trial(seed, recurrent);
      ASSERT_NO_THROW(trial.run()) << "seed " << seed << ", recurrent " << recurrent;
      reused_pages += trial.reused_pages;
      evictions += trial.evictions;
    }
    EXPECT_GT(reused_pages, 400);
    EXPECT_GT(evictions, 400);
  }
}

}  // namespace
}  // namespace shunter
