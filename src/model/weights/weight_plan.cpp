#include "model/weights/weight_plan.h"

namespace shunter {
namespace {

Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t columns = tensor.size(-1);
  return tensor.reshape({tensor.shape().elements() / columns, columns}).slice(0, first, count);
}

Matrix place_of(const Weight& weight, const Piece& piece, const Matrix& whole) {
  Matrix place{rows_of(whole.values, piece.to_row, piece.rows)};
  if (whole.scales) {
    place.scales = rows_of(whole.scales, scale_row(weight.shape, piece.to_row),
                           ceil_div(weight.row_in_band(piece) + piece.rows, kScaleBlock));
  }
  if (whole.row_scales)
    place.row_scales =
        whole.row_scales.reshape({whole.row_scales.shape().elements()}).slice(0, piece.to_row, piece.rows);
  return place;
}

Matrix allocate(Arena& arena, const ResidentType& kept, const Shape& shape) {
  const auto take = [&](DType dtype, const Shape& sizes) { return arena.take(dtype, sizes); };
  Matrix place = kept.format == Format::kPlain ? Matrix{take(kept.dtype, shape)}
                                               : quantized_weight(kept.format, shape, take, kept.per_channel);
  place.weight_only = kept.weight_only;
  return place;
}

bool fits_its_room(const Weight& weight, const ResidentType& kept) {
  const Matrix& room = weight.room;
  return room && room.format() == kept.format && room.weight_only == kept.weight_only &&
         (kept.format != Format::kBlockFp8 || static_cast<bool>(room.row_scales) == kept.per_channel) &&
         (room.scales || room.values.dtype() == kept.dtype) && room.values.size(0) == weight.shape[0] &&
         room.columns() == weight.shape[1];
}

}  // namespace

Matrix WeightPlan::add(WeightSource& source, Weight weight) {
  const ResidentType kept = source.inspect(weight);
  const Shape own = weight.shape;
  const Shape shape = weight.spare_experts > 0 ? Shape{own[0] + weight.spare_experts, own[1], own[2]} : own;
  const Matrix whole = fits_its_room(weight, kept) ? weight.room : allocate(arena_, kept, shape);
  const auto own_part = [&](const Tensor& tensor) { return tensor.first(own[0]); };
  const Matrix place = weight.spare_experts > 0 ? view_of(whole, own_part) : whole;
  weights_.push_back({&source, std::move(weight), place});
  return whole;
}

Tensor WeightPlan::add_constant(std::vector<float> values) {
  const Tensor place = arena_.take(DType::kF32, {std::ssize(values)});
  constants_.emplace_back(std::move(values), place);
  return place;
}

std::vector<WeightInfo> WeightPlan::list() const {
  std::vector<WeightInfo> all;
  for (const auto& [source, weight, place] : weights_) {
    if (weight.is_duplicate) continue;
    int64_t rows = 0;
    for (const Piece& piece : weight.pieces) rows += piece.rows;
    all.push_back(
        {weight.pieces[0].name, weight.role, place, weight.shape.rank() == 3 ? weight.shape[1] : rows});
  }
  return all;
}

void WeightPlan::load(Stream& stream, Ops& ops, const ReadPieces& read, const Progress& progress) {
  const auto report = [&](int64_t done) {
    if (progress) progress(std::min(done, bytes() - 1), bytes());
  };
  std::vector<PieceRead> reads;
  int64_t filled = 0;
  report(0);
  for (const auto& [values, place] : constants_) stream.copy(place.data(), values.data(), place.bytes());
  for (const auto& [source, weight, place] : weights_) {
    for (const Piece& piece : weight.pieces) {
      if (piece.rows > 0) source->fill(weight, piece, place_of(weight, piece, place), {stream, ops, reads});
    }
    if (reads.empty())
      report(filled += place.values.bytes() + place.scales.bytes() + place.row_scales.bytes());
  }
  if (!reads.empty()) {
    read(reads, [&](double done) {
      report(filled + static_cast<int64_t>(done * static_cast<double>(bytes() - filled)));
    });
  }
  for (const Placed& placed : weights_) ops.repack(placed.place);
  report(bytes());
}

}  // namespace shunter
