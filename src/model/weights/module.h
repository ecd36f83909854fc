#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "model/weights/shard.h"
#include "model/weights/weight_plan.h"

namespace shunter {

/// Several projections of one input, stacked so that one multiplication does them all.
struct FusedProjection {
  struct Part {
    int64_t first;
    int64_t width;
  };

  Matrix weight;
  std::vector<Part> parts;

  /// Slices one projection's columns out of the result.
  [[nodiscard]] Tensor part(const Tensor& result, int index) const {
    return result.slice(1, parts[index].first, parts[index].width);
  }
};

/// One part of a FusedProjection: rows of CHILD.weight, in one run or in several.
struct Rows {
  Rows(std::string name, const Share& run) : child(std::move(name)), runs{run} {}
  /// Takes the same `rows` of each of these `heads`.
  Rows(std::string name, const Share& heads, const Share& rows);

  std::string child;
  std::vector<Share> runs;
};

/// A name in the checkpoint's tree, such as model.layers.3.mlp, from which a layer takes its weights.
class Module {
 public:
  Module(WeightPlan& plan, WeightSource& source, const Shard& shard)
      : plan_(&plan), source_(&source), shard_(shard) {}

  Module operator[](const std::string& child) const;
  Module operator[](int64_t index) const { return (*this)[std::to_string(index)]; }
  /// The child of this module's parent that has this name.
  [[nodiscard]] Module sibling(const std::string& name) const;
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const Shard& shard() const { return shard_; }
  /// Whether the checkpoint has a tensor with exactly this name.
  [[nodiscard]] bool is_stored() const { return source_->has(path_); }

  /// Lets the checkpoint hold tensors under this name that the model does not read.
  void pass_over() const { source_->pass_over(path_ + "."); }
  /// This module without tensor parallelism, so that its weights are read whole.
  [[nodiscard]] Module unsplit() const { return Module(*plan_, *source_, {})[path_]; }
  /// This module, for weights that it has given already in another layout.
  [[nodiscard]] Module again() const;
  /// `WeightSource::peek` of this tensor. Only an FP8 cache's scales need values on the host, so the result
  /// is empty unless the model is loading for such a cache.
  [[nodiscard]] std::vector<float> peek(const std::optional<Shape>& shape = {}) const {
    return plan_->may_peek() ? source_->peek(path_, shape) : std::vector<float>{};
  }
  /// Reads the tensor PATH, where PATH is `path()`.
  [[nodiscard]] Tensor bias(const Share& part) const;
  /// Reads all of the tensor PATH, which has one or two axes, in F32.
  [[nodiscard]] Tensor parameter(const Shape& shape) const;
  /// Reads the integers of the tensor PATH, in I32. Each must be from 0 to `limit` - 1.
  [[nodiscard]] Tensor indices(int64_t rows, int64_t columns, int64_t limit) const;

  // These read PATH.weight.
  [[nodiscard]] Tensor norm(int64_t size, float offset = 0, float multiplier = 1) const;
  /// Joins these `runs` of a small tensor's first axis, in F32: [rows, the last axis].
  [[nodiscard]] Tensor filters(const Shape& stored, const std::vector<Share>& runs) const;
  [[nodiscard]] Matrix matrix(int64_t rows, int64_t columns, Role role = Role::kProjection) const {
    return part_of_matrix(Share::all(rows), Share::all(columns), role);
  }
  [[nodiscard]] Matrix part_of_matrix(const Share& rows, const Share& columns,
                                      Role role = Role::kProjection) const;
  /// The same, but it lies in `room`, a spare expert, if that has its type and shape.
  [[nodiscard]] Matrix part_of_matrix(const Share& rows, const Share& columns, const Matrix& room) const;
  /// Takes `rows` of each of these `heads`, from a matrix with `rows.total` rows a head. The result is
  /// [heads, rows, columns], or [heads, columns, rows] if `transposed`.
  [[nodiscard]] Matrix split_heads(const Share& heads, const Share& rows, int64_t columns,
                                   bool transposed) const;

  [[nodiscard]] FusedProjection fuse(const std::vector<Rows>& parts, int64_t columns,
                                     Role role = Role::kProjection) const;

  // These take this rank's experts, and leave room for `spare` more after them.
  /// Gathers PATH.0.CHILD.weight, PATH.1.CHILD.weight and so on. `shape` is [experts, rows, columns].
  [[nodiscard]] Matrix gather_experts(const std::string& child, const Shape& shape, int spare) const;
  /// Takes part `index` of each expert's rows from PATH, a tensor of [experts, parts * rows, columns].
  [[nodiscard]] Matrix split_experts(const Shape& shape, int index, int parts, int spare) const;

  [[nodiscard]] Tensor constant(std::vector<float> values) const {
    return plan_->add_constant(std::move(values));
  }

 private:
  [[nodiscard]] Matrix add(Weight weight) const;
  [[nodiscard]] Piece piece(const Share& rows, const Share& columns, int64_t to_row = 0) const;
  [[nodiscard]] Matrix stack_experts(const Shape& shape, int spare,
                                     const std::function<Piece(int64_t expert)>& piece_of) const;

  WeightPlan* plan_;
  WeightSource* source_;
  Shard shard_;
  std::string path_;
  bool gives_duplicates_ = false;
};

}  // namespace shunter
