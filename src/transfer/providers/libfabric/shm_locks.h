#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

// In libfabric 1.17, which Debian 12 and Ubuntu 24.04 ship, each shm endpoint has a spin lock in shared
// memory. Its owner holds it while copying and writers wait for it, so a process that is killed then would
// hang the others inside libfabric for ever. No call releases it. With any other version, nothing here has an
// effect.
namespace shunter::transfer {

/// Whether the process is gone or is a zombie.
bool has_ended(pid_t process);

class ShmLock {
 public:
  /// Returns null unless libfabric is 1.17 and the endpoint `name` exists, is `owner`'s and has the known
  /// layout.
  static std::shared_ptr<ShmLock> find(const std::string& name, pid_t owner);

  explicit ShmLock(void* header);
  ~ShmLock();
  ShmLock(const ShmLock&) = delete;
  ShmLock& operator=(const ShmLock&) = delete;

  [[nodiscard]] bool held() const;
  void release() const;

 private:
  void* header_;
  int free_value_;  ///< An unlocked spin lock's value differs between processors.
};

/// A thread that releases the locks that dead peers have left held: their own, and this endpoint's.
class LockBreaker {
 public:
  explicit LockBreaker(std::shared_ptr<ShmLock> own) : own_(std::move(own)), thread_([this] { run(); }) {}
  ~LockBreaker();
  LockBreaker(const LockBreaker&) = delete;
  LockBreaker& operator=(const LockBreaker&) = delete;

  void watch(pid_t process, std::shared_ptr<ShmLock> lock);
  /// Each poll calls this, to show that the endpoint is not stuck.
  void heartbeat() { beats_.fetch_add(1, std::memory_order_relaxed); }

 private:
  struct Watched {
    pid_t process;
    std::shared_ptr<ShmLock> lock;
    int checks_since_death = 0;
  };

  void run();

  std::shared_ptr<ShmLock> own_;
  std::atomic<uint64_t> beats_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::vector<Watched> watched_;
  std::thread thread_;
};

}  // namespace shunter::transfer
