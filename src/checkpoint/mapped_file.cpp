#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/check.h"

namespace shunter {
namespace {

char* map_file(const std::filesystem::path& path, size_t size) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* data = descriptor < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const std::error_code cause(errno, std::generic_category());
  if (descriptor >= 0) close(descriptor);
  require<InvalidInput>(data != MAP_FAILED, "cannot read ", path.string(), ": ", cause.message());
  return static_cast<char*>(data);
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : name_(path.filename()) {
  std::error_code cause;
  size_ = std::filesystem::file_size(path, cause);  // Fails for a pipe, which `open` would wait on.
  require<InvalidInput>(!cause, "cannot read ", path.string(), ": ", cause.message());
  require<InvalidInput>(size_ > 0, name_, " is empty");
  data_ = map_file(path, size_);
  if (bytes().starts_with("version https://git-lfs")) {
    munmap(data_, size_);
    throw InvalidInput(text(name_, " is a Git LFS pointer, not the file itself: run `git lfs pull` in ",
                            path.parent_path().string()));
  }
}

MappedFile::~MappedFile() { munmap(data_, size_); }

void MappedFile::release_pages() const { madvise(data_, size_, MADV_DONTNEED); }

}  // namespace shunter
