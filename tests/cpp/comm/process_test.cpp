// One process a rank. Each is this program again, running the same test.

#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/check.h"
#include "cluster.h"

namespace shunter::comm {
namespace {

namespace fs = std::filesystem;

constexpr int kRanks = 4;
constexpr int kKilled = 2;

AllGather gather_through(const fs::path& folder, int rank) {
  return [folder, rank, round = 0](const Bytes& mine) mutable {
    const auto file_of = [&, now = round++](int other) { return folder / text(now, "-", other); };
    const fs::path draft = folder / text("draft-", rank);
    std::ofstream(draft, std::ios::binary)
        .write(reinterpret_cast<const char*>(mine.data()), std::ssize(mine));
    fs::rename(draft, file_of(rank));
    std::vector<Bytes> all;
    for (int other = 0; other < kRanks; ++other) {
      for (const Deadline deadline(Seconds(60)); !fs::exists(file_of(other));
           std::this_thread::sleep_for(Seconds(1e-3))) {
        require(!deadline.passed(), "rank ", other, " did not start");
      }
      Bytes& blob = all.emplace_back(fs::file_size(file_of(other)));
      std::ifstream(file_of(other), std::ios::binary)
          .read(reinterpret_cast<char*>(blob.data()), std::ssize(blob));
    }
    return all;
  };
}

class ProcessTest : public CommTest {
 protected:
  /// Four ranks work, one is killed between the halves of a dispatch, and the others name it and go on.
  static void survive_a_death(const Layout& layout, Mode mode) {
    const char* rank = std::getenv("SHUNTER_TEST_RANK");
    if (rank == nullptr) return start_ranks();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    be_rank(layout, mode, std::atoi(rank), std::getenv("SHUNTER_TEST_FOLDER"));
  }

 private:
  static void be_rank(const Layout& layout, Mode mode, int number, const fs::path& folder) {
    GroupOptions options = group_options(layout, number, gather_through(folder, number));
    options.startup_timeout = Seconds(20);
    const Group group(options);
    EXPECT_EQ(group.peer_memory(), on_cpu() ? "shared memory" : "cuMem descriptors");
    EXPECT_EQ(group.transport(), layout.per_node == 0 ? "" : layout.provider);
    const ExchangeOptions shape{.mode = mode,
                                .hidden = 256,
                                .experts = 16,
                                .top_k = 4,
                                .max_tokens = 8,
                                .payload = Payload::kFp8,
                                .chunk_tokens = 3,
                                .timeout = Seconds(3)};
    TestRank rank(group, device_for(0, 1), {.options = shape, .ranks = kRanks, .most_tokens = 8}, {});
    for (int step = 0; step < 10; ++step) rank.step();
    ASSERT_FALSE(HasFailure());
    if (number == kKilled) {
      rank.load_tokens();
      rank.send();
      raise(SIGKILL);
    }
    const auto failure = thrown_by<RankFailure>([&] { rank.step(); });
    EXPECT_THAT(failure.ranks, testing::ElementsAre(kKilled));
    EXPECT_THAT(failure.what(), testing::HasSubstr(": rank 2 "));
    rank.mask(failure.ranks);
    for (int step = 0; step < 10; ++step) rank.step();
  }

  static void start_ranks() {
    std::string folder = testing::TempDir() + "shunter-ranks-XXXXXX";
    ASSERT_NE(mkdtemp(folder.data()), nullptr);
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    std::string program = fs::read_symlink("/proc/self/exe");
    std::string filter = text("--gtest_filter=", test.test_suite_name(), ".", test.name());
    std::string brief = "--gtest_brief=1";
    const std::array<char*, 4> arguments{program.data(), filter.data(), brief.data(), nullptr};
    std::array<pid_t, kRanks> processes{};
    for (int rank = 0; rank < kRanks; ++rank) {
      std::array<std::string, 2> added{text("SHUNTER_TEST_RANK=", rank), "SHUNTER_TEST_FOLDER=" + folder};
      std::vector<char*> environment{added[0].data(), added[1].data()};
      for (char** variable = environ; environment.back() != nullptr; ++variable)
        environment.push_back(*variable);
      ASSERT_EQ(posix_spawn(&processes[rank], program.c_str(), nullptr, nullptr, arguments.data(),
                            environment.data()),
                0);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      int status = 0;
      waitpid(processes[rank], &status, 0);
      EXPECT_EQ(status, rank == kKilled ? SIGKILL : 0) << "of rank " << rank;
    }
    fs::remove_all(folder);
  }
};

TEST_P(ProcessTest, OneNodeNeedsNoProxyAndNamesAKilledRank) { survive_a_death({kRanks}, Mode::kDecode); }
TEST_P(ProcessTest, TwoNodesNameAKilledRank) { survive_a_death({kRanks, 2, "tcp"}, Mode::kDecode); }
TEST_P(ProcessTest, TwoNodesNameAKilledRelay) { survive_a_death({kRanks, 2, "tcp"}, Mode::kPrefill); }

SHUNTER_ON_BOTH_BACK_ENDS(ProcessTest);

}  // namespace
}  // namespace shunter::comm
