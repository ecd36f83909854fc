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

}  // namespace
}  // namespace shunter
