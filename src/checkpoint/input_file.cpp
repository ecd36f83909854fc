#include "checkpoint/input_file.h"

#include <fcntl.h>

#include <algorithm>
#include <string_view>

namespace shunter {
namespace {

constexpr std::string_view kLfsPointer = "version https://git-lfs";

/// Opening the file makes NFS ask its server for the status, where `stat` alone could answer from a cache.
/// Without O_NONBLOCK, opening a pipe would wait for a writer.
Descriptor open_with_status(const std::filesystem::path& path, struct stat& status) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return file && fstat(file.number(), &status) == 0 ? std::move(file) : Descriptor();
}

/// A writer can put the modification time back, as `cp -p` does, but it cannot set the change time. Adding or
/// removing a hard link, as backups and caches do, moves that time too, but leaves the contents alone.
bool is_same_version(const struct stat& before, const struct stat& now) {
  const auto same = [](const timespec& one, const timespec& other) {
    return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
  };
  return before.st_ino == now.st_ino && before.st_size == now.st_size && same(before.st_mtim, now.st_mtim) &&
         (same(before.st_ctim, now.st_ctim) || before.st_nlink != now.st_nlink);
}

[[noreturn]] void refuse_unreadable(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  throw InvalidInput(text("cannot read ", path.string(), ": ", cause));
}

}  // namespace

InputFile::InputFile(const std::filesystem::path& path)
    : path_(std::filesystem::absolute(path)), name_(path.filename()) {
  descriptor_ = open_with_status(path, opened_);
  if (!descriptor_) refuse_unreadable(path);
  require<InvalidInput>(S_ISREG(opened_.st_mode), "cannot read ", path.string(),
                        ": it is not a regular file");
  require<InvalidInput>(size() > 0, name_, " is empty");
  require<InvalidInput>(read(0, std::min(size(), std::ssize(kLfsPointer))) != kLfsPointer, name_,
                        " is a Git LFS pointer, not the file itself: run `git lfs pull` in ",
                        path.parent_path().string());
}

void InputFile::read(int64_t offset, std::span<char> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_.number(), out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) refuse_unreadable(path_);
    if (count == 0) refuse_change();
    offset += count;
    out = out.subspan(count);
  }
}

std::string InputFile::read(int64_t offset, int64_t bytes) const {
  std::string out(bytes, '\0');
  read(offset, out);
  return out;
}

void InputFile::prefetch(int64_t offset, int64_t bytes) const {
  posix_fadvise(descriptor_.number(), offset, bytes, POSIX_FADV_WILLNEED);
}

void InputFile::require_unchanged() const {
  struct stat now {};
  if (!open_with_status(path_, now)) refuse_unreadable(path_);
  if (!is_same_version(opened_, now)) refuse_change();
}

void InputFile::refuse_change() const {
  throw InvalidInput(text(
      path_.string(), " changed while it was being read: start again once nothing writes to the checkpoint"));
}

}  // namespace shunter
