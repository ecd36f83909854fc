// The expert exchange between two nodes of eight ranks, each rank with two NICs of its own, as on p5en.

#include <gmock/gmock.h>

#include <numeric>
#include <thread>

#include "comm/rank.h"
#include "test_bed.h"

namespace shunter::comm {
namespace {

using fake_efa::Call;

constexpr int kRanks = 16;

class TwoNodes {
 public:
  /// Returns the ranks' errors, joined.
  std::string start(const std::string& provider, Mode mode) {
    const std::vector<AllGather> gathers = gather_between_threads(kRanks, kTestTimeout);
    const ExchangeOptions options{.mode = mode,
                                  .hidden = 256,
                                  .experts = 64,
                                  .top_k = 8,
                                  .max_tokens = 16,
                                  .payload = Payload::kFp8,
                                  .chunk_tokens = 6,
                                  .timeout = Seconds(1)};
    return on_each<Error>([&](int rank) {
      const Group group(
          {.rank = rank,
           .ranks = kRanks,
           .all_gather = gathers[rank],
           .ranks_per_node = 8,
           .transfer = {.provider = provider, .nics = fake_efa::nic_pair(rank), .spin = Seconds(1e-4)},
           .startup_timeout = fake_efa::has_injected_fault() ? Seconds(3) : kTestTimeout});
      ranks_[rank] = std::make_unique<TestRank>(
          group, open_cpu(1),
          Workload{.options = options, .ranks = kRanks, .most_tokens = 16, .load = Workload::Load::kUniform},
          Usage{});
    });
  }

  /// Takes two steps, whose every row is checked. Returns the ranks' reports of lost peers.
  std::string run() {
    next_step_ += 2;
    return on_each<RankFailure>([&](int rank) {
      ranks_[rank]->workload.step = next_step_;
      for (int step = 0; step < 2; ++step) ranks_[rank]->step();
    });
  }

  /// Restarts the exchange after each failure. Returns the last reports if that does not help.
  std::string run_with_restarts() {
    std::string failures = run();
    for (int restart = 0; restart < 5 && !failures.empty(); ++restart) {
      failures = on_each<Error>([&](int rank) { ranks_[rank]->mask({}); });
      if (failures.empty()) failures = run();
      if (failures.find("the engine has failed") != std::string::npos) break;
    }
    return failures;
  }

  /// The other node masks the ranks from `first` on, and all then take them back.
  std::string mask_and_unmask(int first) {
    std::vector<int> away(kRanks - first);
    std::iota(away.begin(), away.end(), first);
    const std::string errors = on_each<Error>([&](int rank) {
      if (rank < first) ranks_[rank]->exchange.mask(away);
    });
    return errors + on_each<Error>([&](int rank) { ranks_[rank]->exchange.unmask(away); });
  }

  ~TwoNodes() {
    on_each<Error>([&](int rank) { ranks_[rank].reset(); });
  }

 private:
  /// An error of another kind, such as a wrong row, fails the test.
  template <typename Expected>
  static std::string on_each(const std::function<void(int rank)>& body) {
    std::array<std::string, kRanks> errors;
    std::array<std::thread, kRanks> threads;
    for (int rank = 0; rank < kRanks; ++rank) {
      threads[rank] = std::thread([&, rank] {
        try {
          body(rank);
        } catch (const Expected& error) {
          errors[rank] = text("on rank ", rank, ": ", error.what(), "\n");
        } catch (const std::exception& error) {
          ADD_FAILURE() << "on rank " << rank << ": " << error.what();
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    std::string joined;
    for (const std::string& error : errors) joined += error;
    return joined;
  }

  std::array<std::unique_ptr<TestRank>, kRanks> ranks_;
  int next_step_ = 0;
};

class EfaExchange : public fake_efa::EfaTest {
 protected:
  static void survive_an_outage(Mode mode) {
    TwoNodes nodes;
    ASSERT_EQ(nodes.start(GetParam(), mode), "");
    ASSERT_EQ(nodes.run_with_restarts(), "");
    fake_efa::set_pair_down(11, true);
    EXPECT_THAT(nodes.run(), testing::HasSubstr(text("rank 11 (node 1, ", GetParam(), ")")));
    fake_efa::set_pair_down(11, false);
    EXPECT_EQ(nodes.run_with_restarts(), "");
  }

  static void survive_each_call(Mode mode) {
    const fake_efa::Sweep sweep{.quick_calls = {Call::kPacket, Call::kCreateAh}, .soak_samples = 4};
    fake_efa::fail_each_call_in_turn(sweep, [&] {
      TwoNodes nodes;
      if (const std::string error = nodes.start(GetParam(), mode); !error.empty())
        return fake_efa::expect_failed_start(error);
      if (const std::string error = nodes.run_with_restarts(); !error.empty())
        fake_efa::expect_failed_engine(error);
    });
  }
};

SHUNTER_ON_BOTH_FABRICS(EfaExchange);

TEST_P(EfaExchange, DecodeNamesTheRankThatAnOutageCutOffAndRestarts) { survive_an_outage(Mode::kDecode); }
TEST_P(EfaExchange, PrefillNamesTheRankThatAnOutageCutOffAndRestarts) { survive_an_outage(Mode::kPrefill); }
TEST_P(EfaExchange, AMaskedNodeReturnsWithNewKeys) {
  TwoNodes nodes;
  ASSERT_EQ(nodes.start(GetParam(), Mode::kDecode), "");
  ASSERT_EQ(nodes.run_with_restarts(), "");
  ASSERT_EQ(nodes.mask_and_unmask(8), "");
  EXPECT_EQ(nodes.run_with_restarts(), "");
}
TEST_P(EfaExchange, DecodeSurvivesEachCallFailingInTurn) { survive_each_call(Mode::kDecode); }
TEST_P(EfaExchange, PrefillSurvivesEachCallFailingInTurn) { survive_each_call(Mode::kPrefill); }

}  // namespace
}  // namespace shunter::comm
