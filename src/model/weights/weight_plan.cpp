#include "model/weights/weight_plan.h"

namespace shunter {
namespace {

Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  const int64_t columns = tensor.size(-1);
  return tensor.reshape({tensor.shape().elements() / columns, columns}).slice(0, first, count);
}

Matrix place_of(const Piece& piece, const Matrix& whole) {
  const Tensor values = rows_of(whole.values, piece.to_row, piece.rows);
  if (!whole.scales) return {values};
  return {values, rows_of(whole.scales, scale_row(whole.values.shape(), piece.to_row),
                          ceil_div(piece.rows, kScaleBlock))};
}

}  // namespace

Shape scales_shape(const Shape& values) {
  const int64_t rows = ceil_div(values[-2], kScaleBlock);
  const int64_t columns = ceil_div(values[-1], kScaleBlock);
  return values.rank() == 3 ? Shape{values[0], rows, columns} : Shape{rows, columns};
}

int64_t scale_row(const Shape& values, int64_t row) {
  return row / values[-2] * ceil_div(values[-2], kScaleBlock) + row % values[-2] / kScaleBlock;
}

Matrix WeightPlan::add(WeightSource& source, Weight weight) {
  const DType dtype = source.inspect(weight);
  Matrix place{arena_.take(dtype, weight.shape)};
  if (dtype == DType::kFP8) place.scales = arena_.take(DType::kF32, scales_shape(weight.shape));
  weights_.push_back({&source, std::move(weight), place});
  return place;
}

Tensor WeightPlan::add_constant(std::vector<float> values) {
  const Tensor place = arena_.take(DType::kF32, {std::ssize(values)});
  constants_.emplace_back(std::move(values), place);
  return place;
}

void WeightPlan::load(Stream& stream, Ops& ops, const Progress& progress) {
  int64_t done = 0;
  const auto reach = [&](int64_t position) {
    done = position;
    if (progress) progress(done, bytes());
  };
  const Destination destination{stream, ops, [&](int64_t copied) { reach(done + copied); }};

  reach(0);
  for (const auto& [values, place] : constants_) stream.copy(place.data(), values.data(), place.bytes());
  for (const auto& [source, weight, place] : weights_) {
    const int64_t end = done + place.values.bytes() + place.scales.bytes();
    for (const Piece& piece : weight.pieces) {
      if (piece.rows > 0) source->fill(weight, piece, place_of(piece, place), destination);
    }
    reach(end);
  }
  reach(bytes());
}

}  // namespace shunter
