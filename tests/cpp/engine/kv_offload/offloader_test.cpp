// The host tier's books, against toy devices whose copies start early and end late.

#include <gmock/gmock.h>

#include "engine/kv_offload/toy_host.h"
#include "engine/support/fixtures.h"

namespace shunter {
namespace {

/// Conversations on small caches, with random pauses, cancellations, failures, resets and salts.
class OffloadTrial {
 public:
  explicit OffloadTrial(int seed)
      : random_(seed),
        role_(below(4) == 0 ? EngineRole::kDecode : EngineRole::kBoth),
        capacity_(random_capacity()),
        dp_size_(1 << below(3)),
        shape_{.blocks = 4 << below(6),
               .state_blocks = capacity_.recurrent ? 1 + below(3) : 0,
               .block_bytes = below(2) == 0 ? 1 << 10 : 1 << 25,
               .dp_ranks_each = std::min(dp_size_, 1 << below(3))},
        rig_(capacity_, shape_, dp_size_, role_, {.report = report_}),
        slowness_(1 + below(8)) {}

  /// Throws if a token is wrong, a request is stuck, or anything is left held.
  EngineStats run() {
    for (int turn = 0; turn < 400; ++turn) {
      if (turn % 20 == 0) rig_.resize({std::min(shape_.blocks, turn), shape_.blocks});
      if (below(6) == 0) submit();
      const RequestId id = next_id_ - 1 - below(6);
      if (below(25) == 0) cancel(id);
      if (below(40) == 0) rig_.scheduler.reorder(id);
      if (below(20) == 0) rig_.scheduler.set_paused(id, below(2) == 0);
      if (below(30) == 0)
        require(rig_.scheduler.reset_prefix_cache(below(4) > 0) == live_.empty(), "a reset");
      advance();
    }
    for (const auto& [id, request] : live_) rig_.scheduler.set_paused(id, false);
    for (int turn = 0; !rig_.scheduler.idle(); ++turn) {
      require(turn < 100'000, "the scheduler is stuck");
      advance();
    }
    rig_.finish_copies();
    require(live_.empty() && rig_.scheduler.reset_prefix_cache(false), "a request never ended");
    EngineStats stats = rig_.scheduler.stats();
    require(stats.pages_in_use == 0 && stats.offload.used_bytes == 0, "memory is left held");
    for (const auto& [bucket, listed] : report_->changes(0).buckets)
      require(listed.empty(), "a report is stale");
    return stats;
  }

 private:
  struct Turn {
    std::vector<int32_t> tokens;
    std::string salt;
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }

  Capacity random_capacity() {
    Capacity capacity{.sequence_length = 6 * kPageTokens,
                      .sequences = 2 + below(4),
                      .step_tokens = 40 + below(200),
                      .pages = 7 + below(7),
                      .drafts = below(2) * (1 + below(3)),
                      .recurrent = below(2) == 0};
    capacity.snapshots = capacity.recurrent ? 2 + below(6) : 0;
    capacity.has_ngram_drafts = capacity.drafts > 0 && below(2) == 0;
    return capacity;
  }

  void submit() {
    // Most turns go on from an earlier prompt or answer, and some from the middle of one.
    Turn turn = texts_.empty() || below(5) == 0
                    ? Turn{}
                    : texts_[texts_.size() - 1 - below(std::min<int>(8, texts_.size()))];
    if (below(4) == 0 || turn.tokens.size() > 4 * kPageTokens)
      turn.tokens.resize(below(std::min<int>(turn.tokens.size(), 4 * kPageTokens) + 1));
    const bool is_new_tenant = below(10) == 0;
    if (is_new_tenant) turn.salt = text("tenant ", next_id_);
    for (int count = 1 + below(70); count > 0; --count) turn.tokens.push_back(below(ToyDevice::kVocabulary));
    // The poison comes last, so that the failure withdraws pages which earlier steps have finished.
    if (role_ == EngineRole::kBoth && below(15) == 0) turn.tokens.push_back(ToyDevice::kPoison);

    Sequence sequence(HashedTokens(turn.tokens, turn.salt));
    sequence.id = next_id_++;
    sequence.sampling.prompt_length = sequence.known_length();
    sequence.max_length = std::min(sequence.known_length() + 1 + below(120), capacity_.sequence_length);
    sequence.max_local_prefill_tokens = below(2) * 100;
    texts_.push_back(turn);
    live_[sequence.id] = turn;
    rig_.scheduler.add(std::move(sequence));
  }

  void cancel(RequestId id) {
    rig_.scheduler.cancel(id);
    live_.erase(id);
  }

  void advance() {
    if (below(3) == 0 || !rig_.launch()) {
      for (const Output& output : rig_.collect()) check(output);
    }
    while (below(slowness_ + 1) == 0) rig_.host.finish_any(random_);
    if (below(slowness_) == 0) rig_.report();
  }

  void check(const Output& output) {
    Turn& turn = live_.at(output.request);
    const bool is_poisoned = std::ranges::count(turn.tokens, ToyDevice::kPoison) > 0;
    require((output.finish == FinishReason::kError) == is_poisoned, "request ", output.request,
            " failed wrongly");
    require(is_poisoned || (output.token == ToyDevice::next_token(turn.tokens) && output.logprob == 0),
            "request ", output.request, " got a wrong token");
    if (!is_poisoned) turn.tokens.push_back(output.token);
    if (output.finish == FinishReason::kNone) return;
    texts_.push_back(turn);
    live_.erase(output.request);
  }

  std::mt19937 random_;
  EngineRole role_;
  Capacity capacity_;
  int dp_size_;
  HostTierShape shape_;
  std::shared_ptr<CacheReport> report_ = std::make_shared<CacheReport>(100);
  OffloadRig rig_;
  int slowness_;
  RequestId next_id_ = 0;
  std::map<RequestId, Turn> live_;
  std::vector<Turn> texts_;
};

TEST(OffloadTrials, NoCopyChangesATokenAndNothingIsLeftHeld) {
  constexpr int kTrials = 30;
  OffloadStats total;
  int64_t preemptions = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    // With --gtest_shuffle and --gtest_repeat, each round has other seeds.
    const int seed =
        trial + (GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() * kTrials : 0);
    EngineStats stats;
    ASSERT_NO_THROW(stats = OffloadTrial(seed).run()) << "seed " << seed;
    total.restored_tokens += stats.offload.restored_tokens;
    total.evicted_bytes += stats.offload.evicted_bytes;
    preemptions += stats.preemptions;
  }
  EXPECT_GT(total.restored_tokens, kTrials * 4 * kPageTokens);
  EXPECT_GT(total.evicted_bytes, 0);
  EXPECT_GT(preemptions, kTrials / 6);
}

/// The parameter says whether the model has recurrent state.
class OffloaderTest : public testing::TestWithParam<bool> {
 protected:
  OffloadRig& start(int blocks, int dp_size = 1, int dp_ranks_each = 1, EngineRole role = EngineRole::kBoth) {
    rig.emplace(capacity, HostTierShape{blocks, GetParam() ? 1 : 0, 1000, dp_ranks_each}, dp_size, role);
    rig->resize({blocks, blocks});
    return *rig;
  }

  RequestId add(const std::vector<int32_t>& prompt, int max_tokens = 1, const std::string& salt = "") {
    Sequence sequence = toy_sequence(next_id, prompt, max_tokens);
    sequence.text = HashedTokens(prompt, salt);
    rig->scheduler.add(std::move(sequence));
    return next_id++;
  }

  /// Runs a prompt alone, and returns its cached tokens.
  int run(const std::vector<int32_t>& prompt, const std::string& salt = "") {
    add(prompt, 1, salt);
    const Output output = rig->drain().at(0);
    EXPECT_EQ(output.token, ToyDevice::next_token(prompt));
    return output.cached_tokens;
  }

  void evict_to_host() {
    ASSERT_TRUE(rig->scheduler.reset_prefix_cache(/*keeps_host_tier=*/true));
    rig->finish_copies();
  }

  /// It has this many whole pages.
  static std::vector<int32_t> prompt_of(int pages, int seed) {
    return random_prompt(pages * kPageTokens + 30, seed);
  }

  Capacity capacity{.sequence_length = 15 * kPageTokens,
                    .sequences = 4,
                    .step_tokens = 256,
                    .pages = 16,
                    .recurrent = GetParam(),
                    .snapshots = GetParam() ? 4 : 0};
  std::optional<OffloadRig> rig;
  RequestId next_id = 0;
};

TEST_P(OffloaderTest, ConversationsOfFourTimesTheDevicesCacheAllHit) {
  start(80);
  std::vector<std::vector<int32_t>> conversations(8);
  for (int turn = 0; turn < 4; ++turn) {
    for (size_t index = 0; index < conversations.size(); ++index) {
      std::vector<int32_t>& tokens = conversations[index];
      const int reusable = static_cast<int>(tokens.size()) / kPageTokens * kPageTokens;
      const std::vector<int32_t> more =
          random_prompt(turn == 0 ? 5 * kPageTokens + 30 : kPageTokens, 10 * index + turn);
      tokens.insert(tokens.end(), more.begin(), more.end());
      EXPECT_EQ(run(tokens), reusable) << "turn " << turn << " of " << index;
    }
  }
}

TEST_P(OffloaderTest, ATierThatIsSmallerThanTheDevicesCacheAddsToIt) {
  start(GetParam() ? 19 : 12);
  for (int round = 0; round < 3; ++round) {
    for (int seed = 0; seed < 5; ++seed) EXPECT_EQ(run(prompt_of(4, seed)), round == 0 ? 0 : 4 * kPageTokens);
  }
}

TEST_P(OffloaderTest, TenantsAndTextsThatDifferStayApart) {
  start(200);
  std::vector<int32_t> prompt = prompt_of(3, 1);
  run(prompt, "one");
  evict_to_host();
  EXPECT_EQ(run(prompt, "other"), 0);
  EXPECT_EQ(run(prompt), 0);
  evict_to_host();
  EXPECT_EQ(run(prompt, "one"), 3 * kPageTokens);
  evict_to_host();
  ++prompt[0];
  EXPECT_EQ(run(prompt, "one"), 0);
}

TEST_P(OffloaderTest, DpRanksOfOnePoolReuseEachOthersPromptsWhileThoseRun) {
  for (const int dp_ranks_each : {2, 1}) {
    start(200, 2, dp_ranks_each);
    // The first DP rank is so busy that the prompt's second copy goes to the other.
    const std::vector<int32_t> prompt = prompt_of(2, 1);
    add(prompt, 100);
    rig->launch();
    rig->collect();
    rig->finish_copies();
    const RequestId second = add(prompt);
    const std::vector<Output> outputs = rig->drain();
    EXPECT_THAT(rig->scheduler.stats().requests_by_replica, testing::ElementsAre(1, 1));
    EXPECT_EQ(std::ranges::find(outputs, second, &Output::request)->cached_tokens,
              dp_ranks_each == 2 ? 2 * kPageTokens : 0);
  }
}

TEST_P(OffloaderTest, APreemptedRequestComputesNoTokenTwice) {
  for (const EngineRole role : {EngineRole::kBoth, EngineRole::kDecode}) {
    start(200, 1, 1, role);
    for (int seed = 0; seed < 3; ++seed) add(prompt_of(3, seed), 300);
    rig->drain();
    EXPECT_GT(rig->scheduler.stats().preemptions, 0);
    EXPECT_EQ(rig->computed_tokens, 3 * (role == EngineRole::kBoth ? 3 * kPageTokens + 30 + 299 : 300));
    EXPECT_EQ(rig->scheduler.stats().offload.allocation_failures, 0);
  }
}

TEST_P(OffloaderTest, WhatAFailedRequestComputedIsForgottenByThePool) {
  start(200, 2, 2);
  const std::vector<int32_t> prompt = prompt_of(3, 1);
  const RequestId id = add(prompt, 10);
  rig->launch();
  rig->collect();
  rig->finish_copies();
  ASSERT_GT(rig->scheduler.stats().offload.used_bytes, 0);
  ASSERT_TRUE(rig->launch());
  const std::vector<Output> outputs = rig->collect(/*fails=*/true);
  ASSERT_EQ(outputs.at(0).request, id);
  ASSERT_EQ(outputs[0].finish, FinishReason::kError);
  rig->finish_copies();
  EXPECT_EQ(rig->scheduler.stats().offload.used_bytes, 0);
}

TEST_P(OffloaderTest, OthersDecodeWhileALongPromptComesBack) {
  start(200);
  const std::vector<int32_t> prompt = random_prompt(10 * kPageTokens + 20, 1);
  run(prompt);
  evict_to_host();
  add(random_prompt(10, 2), 20);
  const RequestId restored = add(prompt);
  for (int step = 0; step < 5; ++step) {
    ASSERT_TRUE(rig->launch());
    EXPECT_NE(rig->collect().at(0).request, restored);
  }
  const std::vector<Output> outputs = rig->drain();
  EXPECT_EQ(std::ranges::find(outputs, restored, &Output::request)->cached_tokens, 10 * kPageTokens);
  EXPECT_EQ(rig->steps_that_waited, 0);
}

TEST_P(OffloaderTest, ACancelInMidCopyLeavesWholePages) {
  start(200);
  const std::vector<int32_t> prompt = random_prompt(10 * kPageTokens + 20, 1);
  run(prompt);
  evict_to_host();
  const RequestId cancelled = add(prompt);
  const RequestId other = add(random_prompt(10, 2));
  rig->launch();
  rig->scheduler.cancel(cancelled);
  EXPECT_EQ(rig->collect().at(0).request, other);
  ASSERT_FALSE(rig->host.idle());
  EXPECT_EQ(run(prompt), 10 * kPageTokens);
}

TEST_P(OffloaderTest, ATierWithoutMemoryOnlyMisses) {
  rig.emplace(capacity, HostTierShape{100, GetParam() ? 1 : 0, 1000, 1});
  rig->resize({0, 0});
  for (const int seed : {1, 2, 3, 1}) EXPECT_EQ(run(prompt_of(10, seed)), 0);
  EXPECT_GT(rig->scheduler.stats().offload.allocation_failures, 0);
}

/// A snapshot goes by the listed page, which may be that of another sequence with the same prompt.
TEST_P(OffloaderTest, ASnapshotOnAFailedRequestsPageIsNotStoredForThatPagesNextText) {
  capacity.step_tokens = 1000;
  start(200);
  const RequestId failing = add(prompt_of(4, 1), 100);
  rig->launch();
  rig->collect();
  // It parts from the other after one page, and leaves a snapshot there.
  std::vector<int32_t> parting = prompt_of(2, 1);
  ++parting[kPageTokens + 1];
  add(parting);
  rig->launch();
  rig->collect();
  ASSERT_TRUE(rig->launch());
  ASSERT_EQ(rig->collect(/*fails=*/true).at(0).request, failing);
  for (int round = 0; round < 2; ++round) {
    for (int seed = 2; seed < 6; ++seed) {
      std::vector<int32_t> other = prompt_of(4, seed);
      if (round == 1) other.resize(kPageTokens + 1);
      run(other);
    }
    evict_to_host();
  }
}

INSTANTIATE_TEST_SUITE_P(Caches, OffloaderTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Recurrent" : "Paged"; });

TEST(PrefixTreeTest, EqualHashesDoNotMakeEqualPages) {
  PrefixTree tree(/*matches_next_token=*/false);
  const HashedTokens text(random_prompt(kPageTokens + 1, 1), "salt");
  PrefixNode& node = tree.add(nullptr, text.view(), 0);
  EXPECT_EQ(tree.find(nullptr, text.view(), 0), &node);
  std::vector<int32_t> other = text.tokens();
  ++other[5];
  EXPECT_EQ(tree.find(nullptr, {other, "salt", text.page_hashes()}, 0), nullptr);
  EXPECT_EQ(tree.find(nullptr, {text.tokens(), "pepper", text.page_hashes()}, 0), nullptr);
  EXPECT_EQ(tree.find(&node, text.view(), 0), nullptr);
  tree.release(node);
  EXPECT_EQ(tree.size(), 0);
}

}  // namespace
}  // namespace shunter
