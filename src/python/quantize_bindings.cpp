#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "base/format_names.h"
#include "base/log.h"
#include "base/numbers.h"
#include "base/quantize.h"
#include "checkpoint/tensor_files.h"
#include "model/model.h"
#include "python/bindings.h"
#include "python/without_gil.h"

namespace nb = nanobind;
using nb::literals::operator""_a;

namespace shunter {
namespace {

DType dtype_named(const std::string& name) {
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16, DType::kFP8, DType::kE8M0, DType::kU8}) {
    if (text(dtype) == name) return dtype;
  }
  throw InvalidInput("no weight or scale has type " + name);
}

Tensor rows_in(const nb::bytes& bytes, DType dtype, int64_t columns) {
  const auto size = static_cast<int64_t>(bytes.size());
  require<InvalidInput>(columns > 0 && size % (columns * size_of(dtype)) == 0, size,
                        " bytes are not rows of ", columns, " elements of ", dtype);
  return {const_cast<void*>(bytes.data()), dtype, {size / (columns * size_of(dtype)), columns}};
}

/// Gives `tensor` memory that Python owns.
nb::bytes allocate(Tensor& tensor) {
  nb::bytes bytes(static_cast<const void*>(nullptr), tensor.bytes());
  tensor = {const_cast<void*>(bytes.data()), tensor.dtype(), tensor.shape()};
  return bytes;
}

std::pair<double, double> squares_of_errors_and_weights(const Tensor& weights, const Quantized& quantized) {
  const int64_t columns = weights.size(1);
  std::vector<float> exact(columns);
  std::vector<float> rounded(columns);
  // Each column has its own sums, so that the compiler can vectorise the loop.
  std::vector<double> errors(columns);
  std::vector<double> sizes(columns);
  for (int64_t row = 0; row < weights.size(0); ++row) {
    convert(weights[row].data(), weights.dtype(), exact.data(), DType::kF32, columns);
    decode(quantized, {rounded.data(), DType::kF32, {1, columns}}, row);
    for (int64_t i = 0; i < columns; ++i) {
      const double weight = exact[i];
      errors[i] += (rounded[i] - weight) * (rounded[i] - weight);
      sizes[i] += weight * weight;
    }
  }
  return {std::reduce(errors.begin(), errors.end()), std::reduce(sizes.begin(), sizes.end())};
}

nb::tuple quantize_rows(const nb::bytes& bytes, const std::string& dtype, int64_t columns,
                        const std::string& name, int64_t first_row, const std::string& format,
                        float global_scale, std::optional<uint64_t> seed) {
  const Tensor weights = rows_in(bytes, dtype_named(dtype), columns);
  Quantized out = Quantized::layout(format_named(format), weights.size(0), columns);
  out.global_scale = global_scale;
  const nb::bytes values = allocate(out.values);
  const nb::bytes scales = allocate(out.scales);
  std::pair<double, double> squares;
  {
    const WithoutGil no_gil;
    quantize(weights, {name, first_row}, out, seed);
    squares = squares_of_errors_and_weights(weights, out);
  }
  return nb::make_tuple(values, scales, squares.first, squares.second);
}

/// With `per_row`, FP8 has one of `scales` for each row.
nb::bytes decode_rows(const nb::bytes& values, const nb::bytes& scales, const std::string& scale_dtype,
                      int64_t columns, const std::string& format, float global_scale,
                      const std::string& dtype, bool per_row) {
  Quantized matrix = Quantized::layout(format_named(format), 1, columns);
  matrix.values = rows_in(values, matrix.values.dtype(), matrix.values.size(1));
  matrix.scales = rows_in(scales, dtype_named(scale_dtype), per_row ? 1 : matrix.scales.size(1));
  std::vector<float> row_scales;
  std::vector<float> ones;
  if (per_row) {
    const int64_t rows = matrix.values.size(0);
    require<InvalidInput>(matrix.scales.size(0) == rows, rows, " rows cannot have ", matrix.scales.size(0),
                          " scales");
    row_scales.resize(rows);
    convert(scales.data(), matrix.scales.dtype(), row_scales.data(), DType::kF32, rows);
    const Shape blocks = Quantized::layout(matrix.format, rows, columns).scales.shape();
    ones.assign(blocks.elements(), 1);
    matrix.scales = {ones.data(), DType::kF32, blocks};
    matrix.row_scales = {row_scales.data(), DType::kF32, {rows}};
  }
  matrix.global_scale = global_scale;
  Tensor out(nullptr, dtype_named(dtype), {matrix.values.size(0), columns});
  nb::bytes decoded = allocate(out);
  {
    const WithoutGil no_gil;
    decode(matrix, out);
  }
  return decoded;
}

float peak_of_rows(const nb::bytes& bytes, const std::string& dtype, int64_t columns, const std::string& name,
                   int64_t first_row) {
  const Tensor weights = rows_in(bytes, dtype_named(dtype), columns);
  const WithoutGil no_gil;
  return peak_of(weights, {name, first_row});
}

void check_model(const std::filesystem::path& folder) {
  const ModelPlan plan({.folder = folder});
  for (const std::string& warning : plan.files()->unknown_key_warnings()) log_warning(warning);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def(
      "check_files", [](const std::filesystem::path& folder) { const TensorFiles files(folder); },
      "folder"_a);
  module.def("check_model", check_model, "folder"_a);
  module.def("is_projection", is_projection, "name"_a);
  module.def("sharing_global_scale", sharing_global_scale, "name"_a);
  module.def("global_scale_for", global_scale_for, "peak"_a);
  module.def("peak_of", peak_of_rows, "weights"_a, "dtype"_a, "columns"_a, "name"_a, "first_row"_a);
  module.def("quantize_rows", quantize_rows, "weights"_a, "dtype"_a, "columns"_a, "name"_a, "first_row"_a,
             "format"_a, "global_scale"_a = 1.0F, "seed"_a = nb::none());
  module.def("decode_rows", decode_rows, "values"_a, "scales"_a, "scale_dtype"_a, "columns"_a, "format"_a,
             "global_scale"_a = 1.0F, "dtype"_a = "F32", "per_row"_a = false);
}

}  // namespace shunter
