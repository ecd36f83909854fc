#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shunter {

/// Names a run of whole pages of tokens from the start of a sequence. No id is ever given out twice.
using PrefixId = uint64_t;

/// Hands out the rows of recurrent state that stand for prefixes, and takes back the least recently used.
///
/// Steps run in order, so a later one may read or overwrite a row as soon as its writing is planned. Within
/// one step a row is either read or written.
class SnapshotPool {
 public:
  SnapshotPool(int first_row, int count) : first_row_(first_row), rows_(count) {}

  void start_step() { ++step_; }
  /// The step that is being planned. The first is 1.
  [[nodiscard]] int64_t step() const { return step_; }
  [[nodiscard]] int64_t written_in(int row) const { return rows_[row - first_row_].written; }

  /// Whether this step can go on from `row`, which `take` gave for `prefix`, or which is 0.
  [[nodiscard]] bool is_ready(int row, PrefixId prefix) const {
    return stands_for(row, prefix) && rows_[row - first_row_].written < step_;
  }
  [[nodiscard]] bool stands_for(int row, PrefixId prefix) const {
    return row != 0 && rows_[row - first_row_].prefix == prefix;
  }
  void read(int row) { rows_[row - first_row_].used = step_; }
  void withdraw(int row, PrefixId prefix) {
    if (stands_for(row, prefix)) rows_[row - first_row_].prefix = 0;
  }

  /// A row for this step to write, or 0 if it uses them all.
  int take(PrefixId prefix) {
    const auto oldest = std::ranges::min_element(rows_, {}, &Row::used);
    if (oldest == rows_.end() || oldest->used == step_) return 0;
    *oldest = {prefix, step_, step_};
    return first_row_ + static_cast<int>(oldest - rows_.begin());
  }

 private:
  struct Row {
    PrefixId prefix = 0;
    int64_t written = 0;
    int64_t used = 0;
  };

  int first_row_;
  std::vector<Row> rows_;
  int64_t step_ = 1;
};

}  // namespace shunter
