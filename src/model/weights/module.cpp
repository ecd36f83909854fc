#include "model/weights/module.h"

namespace shunter {

Rows::Rows(std::string name, const Share& heads, const Share& rows) : child(std::move(name)) {
  for (int64_t head = heads.first; head < heads.first + heads.count; ++head)
    runs.push_back({head * rows.total + rows.first, rows.count, heads.total * rows.total});
}

Module Module::operator[](const std::string& child) const {
  Module module = *this;
  module.path_ = path_.empty() ? child : path_ + "." + child;
  return module;
}

Module Module::sibling(const std::string& name) const {
  Module module = *this;
  module.path_ = path_.substr(0, path_.rfind('.') + 1) + name;
  return module;
}

Module Module::again() const {
  Module module = *this;
  module.gives_duplicates_ = true;
  return module;
}

Matrix Module::add(Weight weight) const {
  weight.is_duplicate = gives_duplicates_;
  return plan_->add(*source_, std::move(weight));
}

Piece Module::piece(const Share& rows, const Share& columns, int64_t to_row) const {
  return {.name = path_ + ".weight",
          .stored_shape = {rows.total, columns.total},
          .rows = rows.count,
          .from_row = rows.first,
          .from_column = columns.first,
          .to_row = to_row};
}

Tensor Module::norm(int64_t size, float offset, float multiplier) const {
  const Piece whole{.name = path_ + ".weight", .stored_shape = {size}, .rows = 1};
  return add({.role = Role::kNorm,
              .shape = {size},
              .pieces = {whole},
              .offset = offset,
              .multiplier = multiplier})
      .values;
}

Tensor Module::bias(const Share& part) const {
  const Piece run{.name = path_, .stored_shape = {part.total}, .rows = 1, .from_column = part.first};
  return add({.role = Role::kBias, .shape = {part.count}, .pieces = {run}}).values;
}

Tensor Module::parameter(const Shape& shape) const {
  const Piece whole{.name = path_, .stored_shape = shape, .rows = shape.elements() / shape[-1]};
  return add({.role = Role::kFilter, .shape = shape, .pieces = {whole}}).values;
}

Tensor Module::indices(int64_t rows, int64_t columns, int64_t limit) const {
  const Piece whole{.name = path_, .stored_shape = {rows, columns}, .rows = rows};
  return add({.role = Role::kIndices, .shape = {rows, columns}, .pieces = {whole}, .index_limit = limit})
      .values;
}

Tensor Module::filters(const Shape& stored, const std::vector<Share>& runs) const {
  std::vector<Piece> pieces;
  int64_t end = 0;
  for (const Share& run : runs) {
    pieces.push_back({.name = path_ + ".weight",
                      .stored_shape = stored,
                      .rows = run.count,
                      .from_row = run.first,
                      .to_row = end});
    end += run.count;
  }
  return add({.role = Role::kFilter, .shape = {end, stored[-1]}, .pieces = std::move(pieces)}).values;
}

Matrix Module::part_of_matrix(const Share& rows, const Share& columns, Role role) const {
  return add({.role = role, .shape = {rows.count, columns.count}, .pieces = {piece(rows, columns)}});
}

Matrix Module::part_of_matrix(const Share& rows, const Share& columns, const Matrix& room) const {
  return add({.shape = {rows.count, columns.count}, .pieces = {piece(rows, columns)}, .room = room});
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
  return add(std::move(weight));
}

FusedProjection Module::fuse(const std::vector<Rows>& parts, int64_t columns, Role role) const {
  FusedProjection fused;
  std::vector<Piece> pieces;
  int64_t end = 0;
  for (const auto& [child, runs] : parts) {
    const int64_t first = end;
    for (const Share& run : runs) {
      pieces.push_back((*this)[child].piece(run, Share::all(columns), end));
      end += run.count;
    }
    fused.parts.push_back({.first = first, .width = end - first});
    // Padding keeps each part's FP8 scales its own, and its columns of the result aligned.
    end = round_up(end, kScaleBlock);
  }
  fused.weight = add({.role = role, .shape = {end, columns}, .pieces = std::move(pieces)});
  return fused;
}

Matrix Module::stack_experts(const Shape& shape, int spare,
                             const std::function<Piece(int64_t expert)>& piece_of) const {
  const Share mine = shard_.experts(shape[0]);
  Weight weight{.shape = {mine.count, shape[1], shape[2]}, .spare_experts = spare};
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    Piece& piece = weight.pieces.emplace_back(piece_of(expert));
    piece.rows = mine.holds(expert) ? shape[1] : 0;
    piece.to_row = (expert - mine.first) * shape[1];
  }
  return add(std::move(weight));
}

Matrix Module::gather_experts(const std::string& child, const Shape& shape, int spare) const {
  return stack_experts(shape, spare, [&](int64_t expert) {
    return (*this)[expert][child].piece(Share::all(shape[1]), Share::all(shape[2]));
  });
}

Matrix Module::split_experts(const Shape& shape, int index, int parts, int spare) const {
  return stack_experts(shape, spare, [&](int64_t expert) {
    return Piece{.name = path_,
                 .stored_shape = {shape[0], parts * shape[1], shape[2]},
                 .from_row = (expert * parts + index) * shape[1]};
  });
}

}  // namespace shunter
