// A process's files are shunter-PID-TOKEN.NUMBER, and it holds a lock on shunter-PID-TOKEN.lock while it
// lives. The lock tells that it has ended even after a container's restart, when its process id means
// nothing.

#include "transfer/providers/libfabric/shm_files.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <vector>

#include "base/descriptor.h"
#include "transfer/common/encoding.h"

namespace shunter::transfer {
namespace {

namespace fs = std::filesystem;

constexpr const char* kShmFolder = "/dev/shm";
constexpr const char* kLockExtension = ".lock";

struct OwnFiles {
  std::mutex mutex;
  pid_t process = 0;  // A forked child has a copy of this, but none of the files.
  std::string stem;
  Descriptor lock;
};

/// It is never destroyed, because the exit handlers use it.
OwnFiles& own_files() {
  static OwnFiles& files = *new OwnFiles;
  return files;
}

std::vector<fs::path> shm_files() {
  std::error_code unreadable;
  return {fs::directory_iterator(kShmFolder, unreadable), fs::directory_iterator()};
}

/// The lock file goes last, so that another process can finish the job.
void remove_files(const fs::path& stem) {
  for (const fs::path& file : shm_files()) {
    if (file.stem() == stem && file.extension() != kLockExtension) unlink(file.c_str());
  }
  unlink((kShmFolder / stem).concat(kLockExtension).c_str());
}

void remove_own_files() {
  OwnFiles& own = own_files();
  const std::scoped_lock lock(own.mutex);
  if (own.process == getpid()) remove_files(own.stem);
}

/// Users keep files of their own in /dev/shm, so the whole name must fit.
bool is_lock_file(const fs::path& file) {
  return fnmatch("shunter-+([0-9])-+([0-9]).lock", file.filename().c_str(), FNM_EXTMATCH) == 0;
}

void remove_abandoned_files() {
  for (const fs::path& file : shm_files()) {
    if (!is_lock_file(file)) continue;
    const Descriptor lock(open(file.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC));
    if (lock && flock(lock.number(), LOCK_EX | LOCK_NB) == 0) remove_files(file.stem());
  }
}

/// The file gets its extension only once it is locked, or another process could take it for abandoned.
Descriptor create_lock_file(const std::string& stem) {
  const std::string path = text(kShmFolder, "/", stem);
  Descriptor lock(open(path.c_str(), O_RDONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  require_system(lock && flock(lock.number(), LOCK_EX | LOCK_NB) == 0 &&
                     rename(path.c_str(), (path + kLockExtension).c_str()) == 0,
                 "cannot create ", path, kLockExtension);
  return lock;
}

}  // namespace

std::string new_shm_file_name() {
  remove_abandoned_files();
  OwnFiles& own = own_files();
  const std::scoped_lock lock(own.mutex);
  if (own.process != getpid()) {
    own.stem = text("shunter-", getpid(), "-", static_cast<uint32_t>(random_word()));
    own.lock = create_lock_file(own.stem);
    own.process = getpid();
    std::atexit(remove_own_files);
    std::at_quick_exit(remove_own_files);
  }
  return text(own.stem, ".", random_word());
}

}  // namespace shunter::transfer
