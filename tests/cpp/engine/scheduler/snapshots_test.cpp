// What conversations find in the cache of a model with recurrent state. The toy device checks every state.

#include <gtest/gtest.h>

#include "engine/support/fixtures.h"
#include "engine/support/scheduler_rig.h"

namespace shunter {
namespace {

using Tokens = std::vector<int32_t>;

class Chats {
 public:
  explicit Chats(int snapshots, int drafts = 0, int pages = 4096)
      : rig_({.sequence_length = 8192,
              .sequences = 2,
              .step_tokens = 2048,
              .pages = pages,
              .drafts = drafts,
              .recurrent = true,
              .snapshots = snapshots}) {}

  /// Appends `new_tokens` and then the answer to `history`. Returns how many of its old tokens ran again.
  int turn(Tokens& history, int new_tokens, int answer_tokens) {
    const auto known = static_cast<int>(history.size());
    std::ranges::copy(random_prompt(new_tokens, ++turns_), std::back_inserter(history));
    rig_.scheduler.add(toy_sequence(turns_, history, answer_tokens));
    int cached = 0;
    while (!rig_.scheduler.idle()) {
      if (!rig_.launch().empty()) continue;
      for (const Output& output : rig_.collect()) {
        EXPECT_EQ(output.token, ToyDevice::next_token(history));
        history.push_back(output.token);
        cached = output.cached_tokens;
      }
    }
    return known - cached;
  }

  /// The conversations take turns. Returns the share of the last two rounds' turns that resumed near their
  /// end.
  double hit_rate(int conversations, int rounds = 5) {
    std::vector<Tokens> histories(conversations);
    int hits = 0;
    for (int round = 0; round < rounds; ++round) {
      for (Tokens& history : histories) {
        const bool is_hit = turn(history, 200, 20) <= 2 * kPageTokens;
        hits += is_hit && round >= rounds - 2 ? 1 : 0;
      }
    }
    return hits / (2.0 * conversations);
  }

 private:
  SchedulerRig rig_;
  int turns_ = 0;
};

TEST(Snapshots, HitsFallInProportionOnceConversationsOutnumberThem) {
  constexpr int kRows = 32;
  for (const int conversations : {16, 20, 28, 33, 48, 96}) {
    const double best = std::min(1.0, 1.0 * kRows / conversations);
    EXPECT_GE(Chats(kRows).hit_rate(conversations), conversations <= 28 ? 1 : 0.85 * best) << conversations;
  }
}

TEST(Snapshots, ConversationsThatHaveEndedGiveUpTheirPlaces) {
  Chats chats(16);
  for (int generation = 0; generation < 3; ++generation) EXPECT_EQ(chats.hit_rate(12, 8), 1) << generation;
}

TEST(Snapshots, ANewPromptIsFoundAgainWhenAllPlacesAreTaken) {
  Chats chats(16);
  chats.hit_rate(40, 3);
  const Tokens system = random_prompt(500, 1000);
  for (int user = 0; user < 12; ++user) {
    Tokens history = system;
    const int again = chats.turn(history, 300, 3);
    if (user >= 2) {
      EXPECT_LT(again, kPageTokens) << user;
    }
  }
}

TEST(Snapshots, ATurnResumesWithinAPageOfTheEndOfTheLastAnswer) {
  for (const int drafts : {0, 1, kMaxDrafts}) {
    Chats chats(4, drafts);
    Tokens history;
    chats.turn(history, 100, 1);
    for (int answer = 64; answer < 140; answer += 3) {
      history.resize(100);
      chats.turn(history, 30, answer);
      EXPECT_LE(chats.turn(history, 5, 1), kPageTokens) << drafts << " drafts, " << answer << " tokens";
    }
  }
}

TEST(Snapshots, ATurnThatChangesTheAnswerResumesNearTheChange) {
  for (const int dropped : {1, 3, 60, 700}) {
    Chats chats(16);
    Tokens history;
    chats.turn(history, 100, 20 * kPageTokens + 1 - 100);
    history.resize(history.size() - dropped);
    EXPECT_LE(chats.turn(history, 10, 1), dropped < kPageTokens ? kPageTokens : 512) << dropped;
  }
}

TEST(Snapshots, ATurnThatDropsTheEndOfThePromptResumesNearWhereTheyPart) {
  for (const int length : {4993, 4997, 5050}) {
    for (const int dropped : {0, 2, 15, 100, 400, 1500}) {
      Chats chats(16);
      Tokens history;
      chats.turn(history, length, 1);
      history.resize(length - dropped);
      EXPECT_LE(chats.turn(history, 10, 1), 16 + kPageTokens + (dropped < 16 ? 0 : 3 * dropped))
          << length << " - " << dropped;
    }
  }
}

// The turn computes some pages again, and its later ones are found through their older equals.
TEST(Snapshots, PagesBetweenASnapshotAndTheEndOfAMatchStayCached) {
  Chats chats(32, 0, 30);
  Tokens history;
  chats.turn(history, 20 * kPageTokens + 20, 1);
  history.resize(16 * kPageTokens);
  ASSERT_GT(chats.turn(history, 4 * kPageTokens + 20, 1), kPageTokens);
  Tokens other;
  chats.turn(other, 8 * kPageTokens, 1);
  EXPECT_LT(chats.turn(history, 1, 1), kPageTokens);
}

}  // namespace
}  // namespace shunter
