#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shunter/transfer.h"

namespace shunter::transfer {

/// This is long enough for a loaded or emulated machine. Only a failing test waits it out.
inline constexpr Seconds kTestTimeout{60};
/// The timeout of an operation that is meant to time out.
inline constexpr Seconds kShort{0.3};

struct Fabric {
  std::string provider;
  int nics = 1;
  std::vector<std::string> nic_names;  ///< If this is empty, the provider's default NIC is repeated.

  /// The in-process provider gets delays and EFA's rules.
  [[nodiscard]] Options options(const std::string& name) const;
  friend std::ostream& operator<<(std::ostream& out, const Fabric& fabric);
};

/// Lists each provider in SHUNTER_TEST_PROVIDERS (by default "local tcp shm") with one NIC and with two.
/// SHUNTER_TEST_NICS names the NICs.
std::vector<Fabric> fabrics(bool between_processes = false);
std::string fabric_name(const testing::TestParamInfo<Fabric>& info);

/// Returns pseudo-random bytes. None is 0, so one that has not arrived shows.
Bytes pattern(int64_t bytes, uint64_t seed);
/// Compares without printing megabytes.
testing::AssertionResult same(ByteView actual, ByteView expected);
inline ByteView part(ByteView bytes, int64_t offset, int64_t size) { return bytes.subspan(offset, size); }
bool all_zero(ByteView bytes);
/// Polls `condition` for up to kTestTimeout.
bool eventually(const std::function<bool()>& condition);
/// The message of the `Kind` that `action` throws.
template <typename Kind = InvalidInput, typename Action>
std::string thrown(Action action) {
  try {
    action();
  } catch (const Kind& error) {
    return error.what();
  }
  return "nothing was thrown";
}
testing::AssertionResult has(const std::string& text, const std::string& piece);
/// Counts the calls of operator new so far, by all threads.
int64_t allocations();

/// How one operation ended. It converts to that operation's callback, and may be destroyed first.
class Result {
 public:
  operator Callback() const;  // NOLINT(google-explicit-constructor)
  [[nodiscard]] bool ended() const { return shared_->ended; }
  /// Waits until the operation has ended.
  [[nodiscard]] const Status& status() const;
  [[nodiscard]] testing::AssertionResult ok() const;

 private:
  struct Shared {
    Status status;
    std::atomic<bool> ended = false;
  };
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

/// An engine and one registered buffer.
struct Node {
  /// With `fake_gpu` the buffer passes for GPU memory that no NIC can reach, and changes only when queued
  /// copies are waited for.
  Node(const Options& options, Bytes contents, bool fake_gpu = false);

  RemoteRegion import(const Node& other) { return engine.import_region(other.region.descriptor()); }
  /// Imports the other's region, and waits until a write to it has got through.
  RemoteRegion reach(const Node& other);
  Status write(const Write& write);
  Status await(uint32_t immediate, int64_t count = 1, Seconds timeout = kTestTimeout);

  Bytes memory;
  TransferEngine engine;
  Region region;
};

/// Blocks an engine's polling thread for as long as it lives.
class Stall {
 public:
  explicit Stall(TransferEngine& engine);
  ~Stall() { *phase_ = 2; }

 private:
  std::shared_ptr<std::atomic<int>> phase_ = std::make_shared<std::atomic<int>>(0);
};

/// This program again, as an engine named "child" with a region of kBytes. It imports the parent's region.
class PeerProcess {
 public:
  static constexpr int64_t kBytes = 1 << 20;
  static constexpr uint32_t kImmediate = 77;

  /// The roles:
  ///   echo   writes its region back after one immediate, and exits on any message;
  ///   idle   only receives;
  ///   flood  writes its region over and over, and is stopped once three writes have completed.
  PeerProcess(const Fabric& fabric, Node& parent, const std::string& role);
  ~PeerProcess();

  /// Waits until the process has ended or stopped, and returns waitpid's status.
  int wait();
  void signal(int number) const;
  /// The process's files in /dev/shm, sorted.
  [[nodiscard]] std::vector<std::string> shm_files() const;

  RemoteRegion region;

 private:
  int process_ = 0;
  bool ended_ = false;
};

}  // namespace shunter::transfer
