#include "engine/scheduler/sequence_table.h"

#include <gmock/gmock.h>

#include <set>

#include "engine/support/toy_executor.h"

namespace shunter {
namespace {

using enum SequenceState;

std::vector<RequestId> ids_in(const auto& sequences) {
  std::vector<RequestId> ids;
  ids.reserve(sequences.size());
  for (const Sequence* sequence : sequences) ids.push_back(sequence->id);
  return ids;
}

TEST(SequenceStates, EachIsReachableAndNoneFollowsTheEnd) {
  std::set<SequenceState> reached{kWaiting};
  for (int round = 0; round < kSequenceStates; ++round) {
    for (const SequenceState from : std::set(reached)) {
      for (int index = 0; index < kSequenceStates; ++index) {
        const auto to = static_cast<SequenceState>(index);
        if (!is_valid_transition(from, to)) continue;
        reached.insert(to);
        EXPECT_FALSE(has_ended(from)) << from << " to " << to;
        // Memory that a transfer may still write must not be freed by queueing its sequence.
        EXPECT_FALSE(from == kWaitingForRemoteKv && is_queued(to)) << to;
        EXPECT_FALSE(from == kSuspect && to == kRunning);
      }
    }
  }
  EXPECT_EQ(reached.size(), kSequenceStates);
}

TEST(SequenceTable, TheStateDecidesWhereASequenceIs) {
  SequenceTable table;
  for (RequestId id = 0; id < 3; ++id) table.add(toy_sequence(id, {1}, 1));
  for (const RequestId id : {1, 0}) table.set_state(*table.find(id), kRunning);
  EXPECT_THAT(ids_in(table.admitted()), testing::ElementsAre(1, 0));
  table.set_state(*table.find(0), kWaiting);
  EXPECT_THAT(ids_in(table.queued()), testing::ElementsAre(0, 2));

  Sequence& ending = *table.find(1);
  table.set_state(ending, kEnded);
  EXPECT_EQ(table.find(1), nullptr);
  EXPECT_EQ(std::tuple(table.count(kWaiting), table.count(kRunning), table.count(kEnded)),
            std::tuple(2, 0, 1));
  table.erase(ending);
  table.erase(*table.find(2));
  EXPECT_EQ(table.find(2), nullptr);
  EXPECT_EQ(table.size(), 1);
}

TEST(SequenceTable, RefusesWhatTheStateForbids) {
  SequenceTable table;
  Sequence& sequence = table.add(toy_sequence(7, {1}, 1));
  EXPECT_THAT([&] { table.set_state(sequence, kSuspect); },
              testing::ThrowsMessage<Error>(testing::StrEq("request 7 cannot go from waiting to suspect")));
  EXPECT_THROW(table.add(toy_sequence(7, {1}, 1)), Error);
  table.set_state(sequence, kRunning);
  EXPECT_THROW(table.erase(sequence), Error);
  EXPECT_THROW(table.restart(sequence), Error);
  EXPECT_EQ(std::pair(sequence.state(), table.size()), std::pair(kRunning, 1));
}

TEST(SequenceTable, ARestartLeavesTheMemoryWithTheOldTransfer) {
  SequenceTable table;
  Sequence& old = table.add(toy_sequence(0, {1, 2}, 1));
  table.add(toy_sequence(1, {1}, 1));
  old.kv.pages = {5};
  old.transfer_id = 3;
  table.set_state(old, kWaitingForRemoteKv);
  table.restart(old);
  EXPECT_EQ(std::tuple(old.state(), old.kv.pages.size(), old.transfer_id),
            std::tuple(kAbortingRemoteKv, 1, 3));

  table.erase(old);
  const Sequence* fresh = table.find(0);
  ASSERT_EQ(fresh, *table.queued().begin());
  EXPECT_EQ(std::tuple(fresh->state(), fresh->kv.pages.size(), fresh->transfer_id),
            std::tuple(kWaiting, 0, 0));
  EXPECT_THAT(fresh->text.tokens(), testing::ElementsAre(1, 2));
}

}  // namespace
}  // namespace shunter
