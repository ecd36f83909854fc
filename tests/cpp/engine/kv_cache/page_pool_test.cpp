#include "engine/kv_cache/page_pool.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace shunter {
namespace {

/// One full page of each of `fillers`, and one token more.
std::vector<int32_t> pages_of(const std::vector<int32_t>& fillers) {
  std::vector<int32_t> tokens;
  for (const int32_t filler : fillers) tokens.insert(tokens.end(), kPageTokens, filler);
  tokens.push_back(0);
  return tokens;
}

/// Runs a sequence from start to end, and returns how many pages it reused.
int pass_through(PagePool& pool, const std::vector<int32_t>& tokens, std::string_view salt = "") {
  PageTable table;
  const int cached = pool.open(table, {tokens, salt}).value_or(-kPageTokens);
  pool.publish(table, {tokens, salt}, static_cast<int>(tokens.size()));
  pool.close(table);
  return cached / kPageTokens;
}

TEST(PagePool, ReusesAPageOnlyAfterTheSamePrefix) {
  PagePool pool({.pages = 16}, true);
  EXPECT_EQ(pass_through(pool, pages_of({1, 2, 3})), 0);
  EXPECT_EQ(pass_through(pool, pages_of({1, 2, 3})), 3);
  EXPECT_EQ(pass_through(pool, pages_of({1, 3})), 1);
  EXPECT_EQ(pass_through(pool, pages_of({2, 3})), 0);
  std::vector<int32_t> nearly = pages_of({1, 2});
  nearly[2 * kPageTokens - 1] = 9;
  EXPECT_EQ(pass_through(pool, nearly), 1);
}

TEST(PagePool, ReusesAPageOnlyUnderTheSameSalt) {
  PagePool pool({.pages = 16}, true);
  for (const int reused : {0, 2}) {
    for (const char* salt : {"", "a", "b"})
      EXPECT_EQ(pass_through(pool, pages_of({1, 2}), salt), reused) << salt;
  }
}

TEST(PagePool, WithdrawsWhatASequenceComputedButNotWhatItFound) {
  PagePool pool({.pages = 16}, true);
  pass_through(pool, pages_of({1}));
  const std::vector<int32_t> tokens = pages_of({1, 2, 3});
  PageTable table;
  pool.open(table, {tokens});
  pool.publish(table, {tokens}, 2 * kPageTokens);
  EXPECT_EQ(pool.cached({tokens}), 2 * kPageTokens);
  pool.withdraw(table);
  pool.publish(table, {tokens}, 3 * kPageTokens);
  pool.close(table);
  EXPECT_EQ(pass_through(pool, tokens), 1);
}

TEST(PagePool, LeavesTheLastTokenToBeComputed) {
  PagePool pool({.pages = 4}, true);
  const std::vector<int32_t> two_pages(size_t{2} * kPageTokens, 7);
  pass_through(pool, two_pages);
  EXPECT_EQ(pass_through(pool, two_pages), 1);
}

TEST(PagePool, EvictsTheLeastRecentlyUsedSequenceFromItsEnd) {
  PagePool pool({.pages = 5}, true);
  pass_through(pool, pages_of({1, 2}));
  pass_through(pool, pages_of({3, 4}));
  pass_through(pool, pages_of({1, 2}));
  pass_through(pool, pages_of({5}));
  EXPECT_EQ(pass_through(pool, pages_of({1, 2})), 2);
  EXPECT_EQ(pass_through(pool, pages_of({3, 4})), 1);
}

TEST(PagePool, ReusesNothingIfToldNotTo) {
  PagePool pool({.pages = 4}, false);
  pass_through(pool, pages_of({1, 2}));
  EXPECT_EQ(pass_through(pool, pages_of({1, 2})), 0);
}

TEST(PagePool, NeverServesOrOverwritesAnotherTextsPage) {
  constexpr int kPages = 12;
  std::mt19937 random(0);
  PagePool pool({.pages = kPages}, true);
  std::vector<PageTable> tables(5);
  std::vector<std::vector<int32_t>> written(
      kPages);  // The fillers of the text up to and including each page.
  int reused = 0;
  for (int turn = 0; turn < 5000; ++turn) {
    PageTable& table = tables[random() % tables.size()];
    pool.close(table);
    std::set<int32_t> held;
    for (const PageTable& other : tables) held.insert(other.pages.begin(), other.pages.end());
    ASSERT_EQ(pool.held(), held.size());

    std::vector<int32_t> fillers(random() % 5);
    for (int32_t& filler : fillers) filler = static_cast<int32_t>(random() % 2);
    const std::optional<int> cached = pool.open(table, {pages_of(fillers)});
    if (!cached) {
      ASSERT_GT(held.size() + fillers.size() + 1, kPages);
      ASSERT_EQ(pool.held(), held.size());
      continue;
    }
    for (int index = 0; index < std::ssize(table.pages); ++index) {
      const int32_t page = table.pages[index];
      std::vector<int32_t> text;
      if (index < std::ssize(fillers)) text.assign(fillers.begin(), fillers.begin() + index + 1);
      const bool is_cached = index < *cached / kPageTokens;
      ASSERT_TRUE(is_cached ? written[page] == text : !held.contains(page)) << "turn " << turn;
      written[page] = text;
    }
    pool.publish(table, {pages_of(fillers)}, kPageTokens * static_cast<int>(fillers.size()));
    reused += *cached / kPageTokens;
  }
  EXPECT_GT(reused, 1000);
}

}  // namespace
}  // namespace shunter
