#include "engine/scheduler/draft_policy.h"

#include <gtest/gtest.h>

#include <array>

namespace shunter {
namespace {

/// The sizes are about those of Qwen3-30B-A3B on an H200.
Capacity capacity_with(bool has_ngram_drafts) {
  return {.drafts = 4,
          .has_ngram_drafts = has_ngram_drafts,
          .adapts_width = true,
          .step_cost = {.fixed = 5e9, .experts = 29e9, .expert_share = 1.0 / 16, .per_token = 4e7}};
}

bool verifies(std::span<const DraftOutlook> ranks) {
  DraftPolicy policy(capacity_with(true));
  policy.update(ranks);
  return policy.wants_drafts();
}

bool verifies(const DraftOutlook& outlook) { return verifies(std::array{outlook}); }

TEST(DraftPolicy, NgramDraftsAreVerifiedOnlyIfEnoughAreLikelyToBeRight) {
  EXPECT_FALSE(verifies({.sequences = 1}));
  EXPECT_FALSE(verifies({.sequences = 1, .drafting = 1, .expected = 0.5}));
  EXPECT_TRUE(verifies({.sequences = 1, .drafting = 1, .expected = 2}));
  // A batch that reads every expert anyway needs less, until it is bound by arithmetic.
  EXPECT_TRUE(verifies({.sequences = 48, .drafting = 48, .expected = 24}));
  EXPECT_FALSE(verifies({.sequences = 256, .drafting = 256, .expected = 128}));
}

TEST(DraftPolicy, OneDpRanksDraftsDoNotWidenTheStepsOfMany) {
  std::vector<DraftOutlook> ranks(16, {.sequences = 8});
  ranks[0] = {.sequences = 8, .drafting = 2, .expected = 7};
  EXPECT_TRUE(verifies(ranks[0]));
  EXPECT_FALSE(verifies(ranks));
}

TEST(DraftRecord, FollowsTheLatestDrafts) {
  DraftRecord record;
  for (int count = 0; count < 8; ++count) record.note(false);
  EXPECT_LT(record.expected_of(4), 0.2);
  for (int count = 0; count < 20; ++count) record.note(true);
  EXPECT_GT(record.expected_of(4), 3);
}

TEST(DraftPolicy, MtpDraftsBackOffAndComeBack) {
  DraftPolicy policy(capacity_with(false));
  const auto share_with_drafts = [&](int sequences, double accepted_each) {
    constexpr int kSteps = 1024;
    int wide = 0;
    for (int step = -kSteps / 2; step < kSteps; ++step) {
      const int checked = policy.wants_drafts() ? sequences : 0;
      wide += step >= 0 && checked > 0 ? 1 : 0;
      policy.update(std::array{DraftOutlook{.sequences = sequences,
                                            .checked = checked,
                                            .accepted = static_cast<int>(checked * accepted_each)}});
    }
    return 1.0 * wide / kSteps;
  };
  EXPECT_EQ(share_with_drafts(48, 0.75), 1);
  EXPECT_LT(share_with_drafts(256, 0.75), 0.02);
  EXPECT_EQ(share_with_drafts(48, 0.75), 1);
  EXPECT_LT(share_with_drafts(48, 0.1), 0.02);
  EXPECT_EQ(share_with_drafts(48, 2), 1);
}

}  // namespace
}  // namespace shunter
