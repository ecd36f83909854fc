#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "model/weights/weight_source.h"
#include "ops/arena.h"

namespace shunter {

using Progress = std::function<void(int64_t done_bytes, int64_t total_bytes)>;
using ReadPieces =
    std::function<void(std::span<const PieceRead> pieces, const std::function<void(double done)>& progress)>;

/// A weight of a built model, without the pieces that say where its values come from.
struct WeightInfo {
  std::string name;  // The first of the checkpoint's tensors that it is made of.
  Role role;
  Matrix place;
  int64_t rows;  // The rows of one matrix, without the padding between fused projections.
};

/// The weights that a model's layers ask for as they are built. Each is checked and given its place at once,
/// and its values follow in `load`.
class WeightPlan {
 public:
  /// `may_peek` is as in `Module::peek`.
  explicit WeightPlan(Arena arena, bool may_peek = false) : arena_(arena), may_peek_(may_peek) {}

  [[nodiscard]] bool may_peek() const { return may_peek_; }

  /// The result includes any spare experts.
  Matrix add(WeightSource& source, Weight weight);
  /// Places values that are computed rather than stored.
  Tensor add_constant(std::vector<float> values);

  [[nodiscard]] int64_t bytes() const { return arena_.used(); }
  /// Lists the weights in the order in which they were added, without duplicates.
  [[nodiscard]] std::vector<WeightInfo> list() const;
  /// `read` loads the pieces that come from checkpoints, and reports the fraction that it has done. The
  /// values may still be on their way when this returns, so `progress` stays below the total.
  void load(Stream& stream, Ops& ops, const ReadPieces& read, const Progress& progress);

 private:
  struct Placed {
    WeightSource* source;
    Weight weight;
    Matrix place;
  };

  Arena arena_;
  bool may_peek_;
  std::vector<Placed> weights_;
  std::vector<std::pair<std::vector<float>, Tensor>> constants_;
};

}  // namespace shunter
