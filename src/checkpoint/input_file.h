#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "base/descriptor.h"

namespace shunter {

/// An open file of a checkpoint. Any thread may read it, and every fault throws InvalidInput with its name.
/// It is not mapped, because touching a mapping past the end of a file that has shrunk kills the process.
class InputFile {
 public:
  /// Refuses a Git LFS pointer in place of the real file.
  explicit InputFile(const std::filesystem::path& path);

  /// The file's name, without its folder.
  [[nodiscard]] const std::string& name() const { return name_; }
  /// The size when the file was opened.
  [[nodiscard]] int64_t size() const { return opened_.st_size; }

  void read(int64_t offset, std::span<char> out) const;
  [[nodiscard]] std::string read(int64_t offset, int64_t bytes) const;
  /// Asks the kernel to start reading, so that many small reads can wait for the storage together.
  void prefetch(int64_t offset, int64_t bytes) const;
  /// Throws if the file has been written, replaced or removed since it was opened. Otherwise all reads so far
  /// saw one version of it.
  void require_unchanged() const;

 private:
  [[noreturn]] void refuse_change() const;

  std::filesystem::path path_;
  std::string name_;
  Descriptor descriptor_;
  struct stat opened_ {};
};

}  // namespace shunter
