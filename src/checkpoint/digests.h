#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

#include "checkpoint/tensor_files.h"

namespace shunter {

/// The hash of all the bytes of one matrix, which is a tensor, or one expert's part of a fused tensor.
struct MatrixDigest {
  // Matrices are numbered in order of their tensors' names, so the split into files plays no part.
  int64_t matrix;
  uint64_t digest;
};

/// Hashes a checkpoint's matrices as the ranks of one process read them, each block of rows once. A process
/// hashes only the matrices that it reads from, so it never reads other nodes' experts. Any thread may call
/// it.
class Digests {
 public:
  explicit Digests(const TensorFiles& files);

  /// Hashes the whole blocks among these rows. Their matrices are then required.
  void add(const StoredTensor& tensor, int64_t first_row, std::span<const char> rows);
  /// Makes `complete` hash all of the matrix that has this row.
  void require_matrix(const StoredTensor& tensor, int64_t row);
  /// Reads and hashes what the required matrices still lack, and calls `between_reads` as it goes. Threads
  /// that call it together share the work.
  void complete(const std::function<void()>& between_reads);

  /// The digests of the required matrices. Call it once every thread has returned from `complete`.
  [[nodiscard]] std::vector<MatrixDigest> list() const;
  /// Returns one checksum of every tensor's name, type, shape and bytes, from each node's `list`. It is the
  /// same however the nodes share the matrices. Throws InvalidInput, naming the tensor, if two nodes
  /// disagree.
  [[nodiscard]] uint64_t combine(const std::vector<std::vector<MatrixDigest>>& by_node) const;

 private:
  struct Matrix {
    const StoredTensor* tensor;
    int64_t first_row;
    std::span<std::atomic<uint64_t>> blocks;
  };

  [[nodiscard]] const Matrix& matrix_with(const StoredTensor& tensor, int64_t row) const;

  const TensorFiles& files_;
  std::vector<std::atomic<uint64_t>> blocks_;  // Each is a digest, or one of the states before that.
  std::vector<Matrix> matrices_;
  std::unordered_map<const StoredTensor*, int64_t> first_matrices_;
};

/// A checksum that is quick enough to take before loading. It covers every tensor's name, type and shape, and
/// the first bytes of every matrix, which come to about 300 MB of a terabyte.
uint64_t sample_checksum(const TensorFiles& files);

}  // namespace shunter
