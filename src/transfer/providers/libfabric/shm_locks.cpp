#include "transfer/providers/libfabric/shm_locks.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "transfer/providers/libfabric/library.h"

namespace shunter::transfer {
namespace {

/// The start of libfabric 1.17's `smr_region`.
struct Header {
  uint32_t version_and_flags;
  pid_t owner;
  uint64_t capabilities;
  void* base;
  int lock;
};

constexpr auto kCheckInterval = std::chrono::milliseconds(50);
// The endpoint's own lock does not say who holds it. It counts as abandoned after this many checks (one
// second) without a heartbeat, which is longer than any poll takes.
constexpr int kChecksUntilStuck = 20;

std::atomic_ref<int> lock_word(void* header) { return std::atomic_ref(static_cast<Header*>(header)->lock); }

}  // namespace

bool has_ended(pid_t process) {
  if (kill(process, 0) != 0 && errno == ESRCH) return true;
  std::string status;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), status);
  const size_t name_end = status.rfind(')');
  return name_end != std::string::npos && status.compare(name_end, 3, ") Z") == 0;
}

std::shared_ptr<ShmLock> ShmLock::find(const std::string& name, pid_t owner) {
  if (libfabric().api_version != FI_VERSION(1, 17)) return nullptr;
  const int file = shm_open(name.substr(name.rfind('/') + 1).c_str(), O_RDWR, 0);
  if (file < 0) return nullptr;
  Header copy{};
  const bool expected = read(file, &copy, sizeof copy) == sizeof copy && copy.owner == owner;
  void* header =
      expected ? mmap(nullptr, sizeof copy, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  close(file);
  return header == MAP_FAILED ? nullptr : std::make_shared<ShmLock>(header);
}

ShmLock::ShmLock(void* header) : header_(header) {
  pthread_spinlock_t sample{};
  pthread_spin_init(&sample, PTHREAD_PROCESS_SHARED);
  free_value_ = sample;
  pthread_spin_destroy(&sample);
}

ShmLock::~ShmLock() { munmap(header_, sizeof(Header)); }

bool ShmLock::held() const { return lock_word(header_).load(std::memory_order_relaxed) != free_value_; }

void ShmLock::release() const { lock_word(header_).store(free_value_, std::memory_order_release); }

LockBreaker::~LockBreaker() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void LockBreaker::watch(pid_t process, std::shared_ptr<ShmLock> lock) {
  const std::lock_guard guard(mutex_);
  watched_.push_back({process, std::move(lock)});
}

void LockBreaker::run() {
  std::unique_lock lock(mutex_);
  uint64_t last_beats = 0;
  int stuck_checks = 0;
  while (!changed_.wait_for(lock, kCheckInterval, [&] { return stopping_; })) {
    const uint64_t beats = beats_.load(std::memory_order_relaxed);
    stuck_checks = beats == last_beats && own_->held() ? stuck_checks + 1 : 0;
    last_beats = beats;
    for (Watched& peer : watched_) {
      if (peer.checks_since_death == 0 && !has_ended(peer.process)) continue;
      peer.lock->release();
      if (++peer.checks_since_death >= kChecksUntilStuck && stuck_checks >= kChecksUntilStuck) {
        own_->release();
        stuck_checks = 0;
      }
    }
    std::erase_if(watched_,
                  [](const Watched& peer) { return peer.checks_since_death > 2 * kChecksUntilStuck; });
  }
}

}  // namespace shunter::transfer
