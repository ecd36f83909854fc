#include "engine/executor/output_aggregator.h"

#include <gmock/gmock.h>

namespace shunter {
namespace {

TEST(OutputAggregator, NamesTheRanksThatDidNotFinishAStep) {
  OutputAggregator aggregator({2, 2}, 1, 0);
  for (const int rank : {0, 2, 2}) aggregator.add({.rank = rank});
  EXPECT_THAT(
      [&] { aggregator.take(ShutdownState(), Seconds(0.1)); },
      testing::ThrowsMessage<Error>(testing::StrEq("a step did not finish within 0.1 s on rank 1, rank 3")));
}

TEST(OutputAggregator, TpRanksMayDifferOnlyInARowWhoseMasksOneOfThemMissed) {
  const auto join = [](const std::vector<std::vector<int32_t>>& ranks) {
    std::vector<RunnerOutput> outputs;
    for (const std::vector<int32_t>& tokens : ranks) {
      RunnerOutput& output = outputs.emplace_back(RunnerOutput{.rank = static_cast<int32_t>(outputs.size())});
      for (const int32_t token : tokens) output.sampled.push_back({.token = token});
    }
    return join_outputs(outputs, {3, 1}, {}).sampled.at(0);
  };
  const std::vector<Sampled> joined = join({{1, 5}, {2, 5}, {kMissedMasks, 5}});
  EXPECT_EQ(std::pair(joined[0].token, joined[1].token), std::pair(kMissedMasks, 5));
  EXPECT_THROW(join({{kMissedMasks, 5}, {1, 5}, {1, 6}}), Error);
}

}  // namespace
}  // namespace shunter
