#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>

#include "base/check.h"
#include "device/cpu/host_limits.h"
#include "device/cpu/thread_pool.h"
#include "support/random.h"

namespace shunter::cpu {
namespace {

using std::chrono::milliseconds;

/// Many jobs, some after the helpers have gone to sleep. The plain counters show races to ThreadSanitizer.
void run_random_jobs(int threads, int jobs) {
  ThreadPool pool(threads);
  test::Random random;
  std::vector<int> tasks_by_thread(threads);
  for (int job = 0; job < jobs; ++job) {
    if (job % 200 == 199) std::this_thread::sleep_for(milliseconds(2));
    std::vector<int> runs(random.between(0, 40));
    pool.run(std::ssize(runs), [&](int64_t index, int thread) {
      ++runs.at(index);
      ++tasks_by_thread.at(thread);
    });
    ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
  }
}

TEST(ThreadPool, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 7}) run_random_jobs(threads, 3000);
}

TEST(ThreadPool, FinishesWithFarMoreThreadsThanCores) {
  std::vector<std::jthread> ranks(64);
  for (std::jthread& rank : ranks) rank = std::jthread(run_random_jobs, 3, 300);
}

TEST(ThreadPool, SleepsWhenIdleAndWakesForTheNextJob) {
  constexpr int kThreads = 4;
  ThreadPool pool(kThreads);
  std::this_thread::sleep_for(milliseconds(50));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(milliseconds(200));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 50);

  std::atomic<int> arrived = 0;
  const Deadline deadline(Seconds(30));
  pool.run(kThreads, [&](int64_t /*index*/, int /*thread*/) {
    ++arrived;
    while (arrived < kThreads && !deadline.passed()) std::this_thread::yield();
  });
  EXPECT_FALSE(deadline.passed()) << "the tasks never ran all at once";
}

TEST(ThreadPool, PassesOnAnExceptionAndCarriesOn) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.run(50, [](int64_t index, int /*thread*/) { require(index % 7 != 3, "no"); }), Error);
  std::atomic<int64_t> sum = 0;
  pool.run(5, [&](int64_t index, int /*thread*/) { sum += index; });
  EXPECT_EQ(sum, 10);
}

TEST(CpuDevice, RefusesANegativeThreadCount) { EXPECT_THROW(open_cpu(-1), InvalidInput); }

/// A made-up /proc and /sys, of a machine with 600 KiB free of 1,000.
class HostLimits : public testing::Test {
 protected:
  void SetUp() override {
    write("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 10 kB\nMemAvailable: 600 kB\n");
  }
  void TearDown() override { std::filesystem::remove_all(root()); }

  static std::filesystem::path root() { return text(testing::TempDir(), "shunter-host-", getpid()); }
  static void write(const std::string& name, const std::string& content) {
    std::filesystem::create_directories((root() / name).parent_path());
    std::ofstream(root() / name) << content;
  }
};

TEST_F(HostLimits, AreTheMachinesWithoutALimit) {
  const int cores = usable_cores(root());
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(host_memory(root()).free_bytes, 600 * 1024);
  EXPECT_EQ(host_memory(root()).total_bytes, 1000 * 1024);
  EXPECT_EQ(usable_cores(root()), cores);
}

TEST_F(HostLimits, FollowAnAncestorGroupOfVersion2) {
  write("proc/self/cgroup", "0::/pod/box\n");
  write("sys/fs/cgroup/pod/box/memory.max", "max\n");
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "4000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n");
  write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  EXPECT_EQ(host_memory(root()).free_bytes, 3500);
  EXPECT_EQ(host_memory(root()).total_bytes, 5000);
  EXPECT_EQ(usable_cores(root()), 1);
}

TEST_F(HostLimits, FollowAGroupOfVersion1ThatIsMountedAsTheRoot) {
  write("proc/self/cgroup", "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(host_memory(root()).free_bytes, 1200);
  EXPECT_EQ(usable_cores(root()), 1);
}

}  // namespace
}  // namespace shunter::cpu
