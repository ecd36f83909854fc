#include "model/weights/module.h"

namespace shunter {

Module Module::operator[](const std::string& child) const {
  return Module(plan_, shard_, path_.empty() ? child : path_ + "." + child);
}

Piece Module::piece(const Share& rows, const Share& columns, int64_t to_row) const {
  return {.name = path_ + ".weight",
          .stored_shape = {rows.total, columns.total},
          .rows = rows.count,
          .from_row = rows.first,
          .from_column = columns.first,
          .to_row = to_row};
}

Tensor Module::norm(int64_t size, float multiplier) const {
  const Piece whole{.name = path_ + ".weight", .stored_shape = {size}, .rows = 1};
  return plan_.add({.role = Role::kNorm, .shape = {size}, .pieces = {whole}, .multiplier = multiplier})
      .values;
}

Tensor Module::bias(int64_t size) const {
  const Piece whole{.name = path_, .stored_shape = {size}, .rows = 1};
  return plan_.add({.role = Role::kBias, .shape = {size}, .pieces = {whole}}).values;
}

Matrix Module::matrix(int64_t rows, int64_t columns, Role role) const {
  return plan_.add(
      {.role = role, .shape = {rows, columns}, .pieces = {piece(Share::all(rows), Share::all(columns))}});
}

Matrix Module::part_of_matrix(const Share& rows, const Share& columns) const {
  return plan_.add({.shape = {rows.count, columns.count}, .pieces = {piece(rows, columns)}});
}

Matrix Module::split_heads(const Share& heads, const Share& rows, int64_t columns, bool transposed) const {
  Weight weight{.shape = transposed ? Shape{heads.count, columns, rows.count}
                                    : Shape{heads.count, rows.count, columns}};
  for (int64_t head = 0; head < heads.count; ++head) {
    const Share stored{(heads.first + head) * rows.total + rows.first, weight.shape[1],
                       heads.total * rows.total};
    weight.pieces.push_back(piece(stored, Share::all(columns), head * weight.shape[1]));
    weight.pieces.back().transposed = transposed;
  }
  return plan_.add(std::move(weight));
}

FusedProjection Module::fuse(const std::vector<std::pair<std::string, Share>>& children,
                             int64_t columns) const {
  FusedProjection fused;
  std::vector<Piece> pieces;
  int64_t end = 0;
  for (const auto& [child, rows] : children) {
    pieces.push_back((*this)[child].piece(rows, Share::all(columns), end));
    fused.parts.push_back({.first = end, .width = rows.count});
    // Padding keeps each part's FP8 scales its own, and its columns of the result aligned.
    end += round_up(rows.count, kScaleBlock);
  }
  fused.weight = plan_.add({.shape = {end, columns}, .pieces = std::move(pieces)});
  return fused;
}

Matrix Module::stack_experts(const Shape& shape, const std::function<Piece(int64_t expert)>& piece_of) const {
  const Share mine = shard_.experts(shape[0]);
  Weight weight{.shape = {mine.count, shape[1], shape[2]}};
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    Piece& piece = weight.pieces.emplace_back(piece_of(expert));
    piece.rows = mine.holds(expert) ? shape[1] : 0;
    piece.to_row = (expert - mine.first) * shape[1];
  }
  return plan_.add(std::move(weight));
}

Matrix Module::gather_experts(const std::string& child, const Shape& shape) const {
  return stack_experts(shape, [&](int64_t expert) {
    return (*this)[expert][child].piece(Share::all(shape[1]), Share::all(shape[2]));
  });
}

Matrix Module::split_experts(const Shape& shape, int index, int parts) const {
  return stack_experts(shape, [&](int64_t expert) {
    return Piece{.name = path_,
                 .stored_shape = {shape[0], parts * shape[1], shape[2]},
                 .from_row = (expert * parts + index) * shape[1]};
  });
}

}  // namespace shunter
