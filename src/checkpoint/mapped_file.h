#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace shunter {

/// A file of a checkpoint, mapped read-only.
class MappedFile {
 public:
  /// Throws InvalidInput if the file cannot be read, or is a Git LFS pointer in place of the real one.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  /// Without its folder.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::string_view bytes() const { return {data_, size_}; }

  /// Takes the pages read so far out of this process's resident set. They can still be read again.
  void release_pages() const;

 private:
  std::string name_;
  char* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace shunter
