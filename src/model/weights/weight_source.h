#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/digests.h"
#include "checkpoint/storage.h"
#include "ops/weight_layout.h"

namespace shunter {

enum class Role : uint8_t {
  kNorm,        // Kept in F32.
  kBias,        // Likewise.
  kFilter,      // Likewise: a few weights that an op multiplies by on its way.
  kEmbedding,   // Cannot be quantised.
  kClassifier,  // A router or the output head, which most releases leave unquantised.
  kProjection,
};

/// A run of rows that comes from one tensor of the checkpoint. Rows are counted over every axis but the last.
/// A piece with none is another rank's: it is checked, but not read.
struct Piece {
  std::string name;
  Shape stored_shape;
  int64_t rows = 0;
  int64_t from_row = 0;
  int64_t from_column = 0;
  int64_t to_row = 0;
  bool transposed =
      false;  // Its `rows` are then stored columns, and its columns are the rows from `from_row` on.
};

/// A tensor as the model holds it, which may join or split those of the checkpoint. Rows that no piece
/// covers are padding.
struct Weight {
  Role role = Role::kProjection;
  Shape shape;
  std::vector<Piece> pieces;
  // A norm is (what is stored + offset) * multiplier.
  float offset = 0;
  float multiplier = 1;

  /// Otherwise it is widened to the activations' type.
  [[nodiscard]] bool can_be_kept_in(Format format) const {
    return format == Format::kPlain || std::ranges::all_of(pieces, [&](const Piece& piece) {
             if (is_microscaled(format))
               return !piece.transposed && piece.from_column % kMicroscaledWidth == 0 &&
                      shape[-1] % kMicroscaledWidth == 0;
             return piece.from_row % piece.stored_shape[-2] % kScaleBlock == 0 &&
                    piece.from_column % kScaleBlock == 0;
           });
  }

  /// Of a piece's first row, among the 128 that a row of scales covers.
  [[nodiscard]] int64_t row_in_band(const Piece& piece) const {
    return piece.to_row % shape[-2] % kScaleBlock;
  }
};

/// How a weight lies in memory.
struct Kept {
  Format format = Format::kPlain;
  DType dtype = DType::kBF16;  // Of plain values.
  bool weight_only = false;    // As in Matrix.

  bool operator==(const Kept&) const = default;
};

/// Where values go, and whom to tell as they get there.
struct Destination {
  Stream& stream;
  Ops& ops;
  std::function<void(int64_t bytes)> advance;
};

/// Where the values of weights come from.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  [[nodiscard]] virtual bool has(const std::string& name) const = 0;
  /// Checks the pieces without reading their values.
  virtual Kept inspect(const Weight& weight) = 0;
  /// Counts every tensor whose name starts so as used.
  virtual void pass_over(const std::string& /*prefix*/) {}
  /// Throws if the source holds a tensor that no inspected weight uses.
  virtual void require_all_used() const = 0;
  /// `out` is the piece's rows of the weight, and the rows of scales that cover them. Pieces come in order.
  virtual void fill(const Weight& weight, const Piece& piece, const Matrix& out,
                    const Destination& destination) = 0;
  /// As in Checkpoint. Call it after the last `fill`.
  virtual void complete_digests(int /*rank*/, int /*ranks*/, const std::function<void()>& /*between_reads*/) {
  }
};

/// Ops read BF16 and quantised weights as they are stored. `quantized_inputs` is as in Storage.
inline Kept kept_as(Role role, Format format, DType stored, DType activations,
                    const std::set<Format>& quantized_inputs) {
  if (role == Role::kNorm || role == Role::kBias || role == Role::kFilter) return {.dtype = DType::kF32};
  if (format != Format::kPlain)
    return {.format = format, .weight_only = is_microscaled(format) && !quantized_inputs.contains(format)};
  return {.dtype = stored == DType::kBF16 ? stored : activations};
}

/// Bounds what loading holds in host memory beside the weights themselves. It makes whole blocks.
inline int64_t rows_at_once(int64_t width, int64_t values = int64_t{4} << 20) {
  return round_up(ceil_div(values, width), kScaleBlock);
}

struct Reading {
  DType activations = DType::kBF16;
  Format declared = Format::kPlain;
  Format quantization = Format::kPlain;  // What projections are converted to. kPlain: they are not.
  std::set<Format> quantized_inputs;     // As in Storage.
};

/// Reads `files`, and adds what it reads to `digests` unless that is null. Both must outlive the result.
std::unique_ptr<WeightSource> stored_weights(const TensorFiles& files, Digests* digests,
                                             const Reading& reading);

/// Makes values on the device, from the tensors' names. They are the same on every back end, and in every
/// layout that cuts no block or group.
std::unique_ptr<WeightSource> random_weights(const Storage& storage, int64_t layers, DType activations);

}  // namespace shunter
