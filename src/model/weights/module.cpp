#include "model/weights/module.h"

namespace shunter {

Module Module::operator[](const std::string& child) const {
  return Module(plan_, path_.empty() ? child : path_ + "." + child);
}

Piece Module::whole_weight(const Shape& shape, int64_t to_row) const {
  return {.name = path_ + ".weight",
          .stored_shape = shape,
          .rows = shape.elements() / shape[-1],
          .to_row = to_row};
}

Tensor Module::norm(int64_t size, float multiplier) const {
  const Shape shape{size};
  return plan_
      .add({.role = Role::kNorm, .shape = shape, .pieces = {whole_weight(shape)}, .multiplier = multiplier})
      .values;
}

Matrix Module::matrix(int64_t rows, int64_t columns, Role role) const {
  const Shape shape{rows, columns};
  return plan_.add({.role = role, .shape = shape, .pieces = {whole_weight(shape)}});
}

FusedProjection Module::fuse(const std::vector<std::pair<std::string, int64_t>>& children,
                             int64_t columns) const {
  FusedProjection fused;
  std::vector<Piece> pieces;
  int64_t end = 0;
  for (const auto& [child, rows] : children) {
    pieces.push_back((*this)[child].whole_weight({rows, columns}, end));
    fused.parts.push_back({.first = end, .width = rows});
    // Padding keeps each part's FP8 scales its own, and its columns of the result aligned.
    end += round_up(rows, kScaleBlock);
  }
  fused.weight = plan_.add({.shape = {end, columns}, .pieces = std::move(pieces)});
  return fused;
}

Matrix Module::gather_experts(const std::string& child, const Shape& shape) const {
  Weight weight{.shape = shape};
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    weight.pieces.push_back((*this)[expert][child].whole_weight({shape[1], shape[2]}, expert * shape[1]));
  }
  return plan_.add(std::move(weight));
}

Matrix Module::split_experts(const Shape& shape, int index, int parts) const {
  const int64_t rows = shape[1];
  Weight weight{.shape = shape};
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    weight.pieces.push_back({.name = path_,
                             .stored_shape = {shape[0], parts * rows, shape[2]},
                             .rows = rows,
                             .from_row = (expert * parts + index) * rows,
                             .to_row = expert * rows});
  }
  return plan_.add(std::move(weight));
}

}  // namespace shunter
