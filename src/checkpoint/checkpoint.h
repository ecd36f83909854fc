#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/digests.h"
#include "checkpoint/tensor_files.h"

namespace shunter {

/// A rectangle of a tensor's elements or of a weight's values. Rows are counted over every axis but the last.
struct Window {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
};

/// One rank's use of the tensors in some files. Whatever is wrong with them throws InvalidInput.
class Checkpoint {
 public:
  /// What is read goes into `digests`, unless that is null. Both arguments must outlive this.
  Checkpoint(const TensorFiles& files, Digests* digests) : files_(files), digests_(digests) {}

  [[nodiscard]] bool has(const std::string& name) const { return files_.tensors().contains(name); }
  /// Null if there is none.
  [[nodiscard]] const StoredTensor* find(const std::string& name) const;
  /// The tensor called `name`, which must have `shape`.
  const StoredTensor& claim(const std::string& name, const Shape& shape);
  /// Lets tensors whose name starts so go unclaimed.
  void pass_over(const std::string& prefix) { passed_over_.insert(prefix); }
  /// A tensor that nothing claimed means that the model is not the one that was saved.
  void require_all_claimed() const;

  /// Reads a window of `tensor` to its own columns of `rows`, which is as wide as the tensor. The other
  /// columns may be left as they were. Any thread may call it.
  void read(const StoredTensor& tensor, const Window& window, char* rows) const;
  /// Hashes the rest of the matrices that were read from, and `rank`'s share of the tensors that the model
  /// does not use. It does nothing without digests.
  void complete_digests(int rank, int ranks, const std::function<void()>& between_reads) const;

 private:
  [[nodiscard]] bool is_passed_over(const std::string& name) const;

  const TensorFiles& files_;
  Digests* digests_;
  std::set<const StoredTensor*> claimed_;
  std::set<std::string> passed_over_;
};

}  // namespace shunter
