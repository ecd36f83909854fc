#include "test_bed.h"

#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <thread>

#include "base/deadline.h"
#include "transfer/providers/libfabric/library.h"

namespace shunter::fake_efa {
namespace {

/// It is set in a process that a TestProcess started.
constexpr const char* kChildVariable = "SHUNTER_TEST_CHILD";
/// It holds the name of the call that will fail in this process or its children, or "none".
constexpr const char* kFaultVariable = "SHUNTER_TEST_FAULT";
constexpr Seconds kProcessTimeout{180};

std::string injected_fault() {
  const char* name = std::getenv(kFaultVariable);
  return name != nullptr ? name : "none";
}

const char* name_of(Call call) { return kCallNames[static_cast<size_t>(call)]; }

bool is_old_libfabric() { return transfer::libfabric().api_version < FI_VERSION(2, 0); }

/// Whether libfabric crashes before it returns from the call in which this one fails. The table in
/// docs/contributors/transfer-engine.md has the reasons.
bool crashes_libfabric(Call call) {
  if (EfaTest::GetParam() != "efa") return false;
  return call == (is_old_libfabric() ? Call::kCreateCq : Call::kPostRecv);
}

/// The middles of `samples` equal parts of 1 to `count`, which is all of them if there are no more.
std::vector<int64_t> spread_over(int64_t count, int64_t samples) {
  samples = std::min(samples, count);
  std::vector<int64_t> chosen(samples);
  for (int64_t part = 0; part < samples; ++part) chosen[part] = 1 + (2 * part + 1) * count / (2 * samples);
  return chosen;
}

}  // namespace

void EfaTest::SetUp() {
  if (std::getenv(kChildVariable) != nullptr) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return;
  }
  reset();
  if (GetParam() == "efa") return;
  if (!has_rdma_write()) GTEST_SKIP() << "efa-direct needs a device with RDMA write";
  if (is_old_libfabric())
    GTEST_SKIP()
        << "this libfabric has no efa-direct; with micromamba installed, scripts/test fetches one that has";
}

std::vector<std::string> nic_pair(int pair) {
  return {text("efa_", 2 * pair, "-rdm"), text("efa_", 2 * pair + 1, "-rdm")};
}

void set_pair_down(int pair, bool down) {
  for (const int nic : {2 * pair, 2 * pair + 1}) set_down(nic, down);
}

TestProcess::TestProcess(const std::string& variable, const std::string& value)
    : output_(memfd_create("output", MFD_CLOEXEC)) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::string program = "efa_test";
  std::string filter = text("--gtest_filter=", test.test_suite_name(), ".", test.name());
  const std::array<char*, 3> arguments{program.data(), filter.data(), nullptr};
  std::array added{text(variable, "=", value), text(kChildVariable, "=1")};
  std::vector<char*> environment{added[0].data(), added[1].data()};
  for (char** inherited = environ; environment.back() != nullptr; ++inherited)
    environment.push_back(*inherited);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_adddup2(&actions, output_.number(), stream);
  const int error =
      posix_spawn(&process_, "/proc/self/exe", &actions, nullptr, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot start a test process");
}

TestProcess::~TestProcess() {
  if (process_ == 0) return;
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

testing::AssertionResult TestProcess::passed() {
  const auto failure = [&](const std::string& how) {
    std::ifstream output(text("/proc/self/fd/", output_.number()));
    return testing::AssertionFailure() << "the process " << how << ":\n" << text(output.rdbuf());
  };
  int status = 0;
  for (const Deadline deadline(kProcessTimeout); waitpid(process_, &status, WNOHANG) == 0;) {
    if (deadline.passed()) return failure("hung");
    std::this_thread::sleep_for(Seconds(2e-3));
  }
  process_ = 0;
  if (WIFSIGNALED(status)) return failure(text("died of signal ", WTERMSIG(status)));
  return status == 0 ? testing::AssertionSuccess() : failure("failed");
}

void fail_each_call_in_turn(const Sweep& sweep, const std::function<void()>& scenario) {
  if (std::getenv(kChildVariable) != nullptr) return scenario();
  ASSERT_TRUE(TestProcess(kFaultVariable, "none").passed());
  std::array<int64_t, kCallNames.size()> counts{};
  for (size_t index = 0; index < counts.size(); ++index) counts[index] = calls(static_cast<Call>(index));

  const bool soaking = std::getenv("SHUNTER_TEST_SOAK") != nullptr;
  int runs = 0;
  int reached = 0;
  for (size_t index = 0; index < counts.size(); ++index) {
    const auto call = static_cast<Call>(index);
    if (crashes_libfabric(call)) continue;
    if (!soaking && !sweep.quick_calls.empty() && std::ranges::count(sweep.quick_calls, call) == 0) continue;
    // libfabric 1.17 is slow to open endpoints.
    if (!soaking && is_old_libfabric() && call < Call::kPacket && call != Call::kCreateAh) continue;
    for (const int64_t nth : spread_over(counts[index], soaking ? sweep.soak_samples : sweep.quick_samples)) {
      reset();
      fail(call, nth);
      EXPECT_TRUE(TestProcess(kFaultVariable, name_of(call)).passed())
          << "with " << name_of(call) << " number " << nth << " of " << counts[index] << " failed";
      ++runs;
      reached += calls(call) >= nth ? 1 : 0;
    }
  }
  // Timing changes some counts, so a run can end before its fault.
  EXPECT_GT(reached, runs / 2);
  std::printf("%d faults were injected\n", reached);
}

bool has_injected_fault() { return injected_fault() != "none"; }

void expect_failed_start(const std::string& error) { EXPECT_TRUE(has_injected_fault()) << error; }

void expect_failed_engine(const std::string& error) {
  EXPECT_THAT(injected_fault(),
              testing::Not(testing::AnyOf("none", name_of(Call::kPacket), name_of(Call::kAcknowledgement))))
      << error;
  EXPECT_THAT(error, testing::HasSubstr("the engine has failed: "));
}

}  // namespace shunter::fake_efa
