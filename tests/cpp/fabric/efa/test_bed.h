#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.h"
#include "fabric/fake_efa/control.h"

// What the tests on the fake EFA devices share. They must be started by scripts/fake-efa, with 32 NICs.
namespace shunter::fake_efa {

/// Runs a test on each of EFA's fabrics, which the parameter names.
class EfaTest : public testing::TestWithParam<std::string> {
 public:
  void SetUp() override;
};

#define SHUNTER_ON_BOTH_FABRICS(Suite)                                    \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("efa-direct", "efa"), \
                           [](const auto& info) { return info.param == "efa" ? "efa" : "efa_direct"; })

/// The names of two NICs that no other `pair` has, as each GPU of a p5en has two.
std::vector<std::string> nic_pair(int pair);
void set_pair_down(int pair, bool down);

/// This program again, running the current test with one more environment variable.
class TestProcess {
 public:
  TestProcess(const std::string& variable, const std::string& value);
  ~TestProcess();
  TestProcess(const TestProcess&) = delete;
  TestProcess& operator=(const TestProcess&) = delete;

  /// Waits for its end. Unless it passed, the result has its output.
  testing::AssertionResult passed();

 private:
  Descriptor output_;
  int process_ = 0;
};

/// How much of a sweep runs. SHUNTER_TEST_SOAK=1 chooses the long form.
struct Sweep {
  std::vector<Call> quick_calls;  ///< The quick form fails only these. Empty means all.
  int quick_samples = 1;          ///< How many of a function's calls fail in turn, spread evenly over them.
  int soak_samples = 1;
};

/// Runs `scenario` in a fresh process without a fault, to count its calls, and then in one for each fault.
/// The scenario must reach its goal or report through the functions below, and the process must not abort or
/// hang.
void fail_each_call_in_turn(const Sweep& sweep, const std::function<void()>& scenario);
bool has_injected_fault();
/// Any injected fault may fail the set-up.
void expect_failed_start(const std::string& error);
/// A verbs call that fails may fail the TransferEngine, which then says so. A loss on the wire must not.
void expect_failed_engine(const std::string& error);

}  // namespace shunter::fake_efa
