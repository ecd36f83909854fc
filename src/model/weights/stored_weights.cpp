#include <algorithm>
#include <utility>

#include "base/format_names.h"
#include "base/log.h"
#include "model/weights/weight_source.h"

namespace shunter {
namespace {

class StoredWeights final : public WeightSource {
 public:
  StoredWeights(const TensorFiles& files, Digests* digests, ReadOptions options)
      : files_(files), digests_(digests), checkpoint_(files, digests), options_(std::move(options)) {}

  [[nodiscard]] bool has(const std::string& name) const override {
    return StoredWeight::exists(checkpoint_, name);
  }
  void pass_over(const std::string& prefix) override { checkpoint_.pass_over(prefix); }
  void require_all_used() const override { checkpoint_.require_all_claimed(); }
  void hash_unused(int rank, int ranks) override { checkpoint_.require_digests_of_unused(rank, ranks); }

  std::vector<float> peek(const std::string& name, const std::optional<Shape>& shape) override {
    const StoredTensor* tensor = checkpoint_.find(name);
    if (!shape && tensor == nullptr) return {};
    std::vector<float> values(shape ? shape->elements() : tensor->rows() * tensor->columns());
    if (!shape) {
      // It stays unclaimed, so that the checksum of the weights does not depend on who peeks.
      require<InvalidInput>(
          tensor->dtype == DType::kF32 || tensor->dtype == DType::kBF16 || tensor->dtype == DType::kF16,
          tensor->label(), " has type ", tensor->dtype, ", but must be BF16, F16 or F32");
      std::vector<char> bytes(tensor->rows() * tensor->row_bytes());
      checkpoint_.read(*tensor, 0, tensor->rows(), bytes.data());
      convert(bytes.data(), tensor->dtype, values.data(), DType::kF32, std::ssize(values));
      return values;
    }
    const Tensor out(values.data(), DType::kF32, {shape->elements() / (*shape)[-1], (*shape)[-1]});
    ReadBuffers buffers;
    const Excerpt stored =
        open({.name = name, .stored_shape = *shape}).read({0, out.size(0), 0, out.size(1)}, buffers);
    if (stored.matrix.format == Format::kPlain) {
      convert(stored.values().data(), stored.values().dtype(), out.data(), DType::kF32, std::ssize(values));
    } else {
      decode(stored.matrix, out);
    }
    return values;
  }

  ResidentType inspect(const Weight& weight) override {
    const StoredWeight first = open(weight.pieces.front());
    const ResidentType alone = resident_type_alone(weight, first);
    ResidentType kept = alone;
    bool has_groups = false;
    bool has_blocks = false;
    const StoredTensor* mismatch = nullptr;
    for (const Piece& piece : weight.pieces) {
      const StoredWeight stored = open(piece);
      inspect_piece(weight.role, piece, stored);
      has_groups = has_groups || is_microscaled(format_of(stored));
      if (mismatch == nullptr && resident_type_alone(weight, stored) != alone) mismatch = &stored.values();
      has_blocks = has_blocks || stored.has_block_scales() || converts(stored);
      kept.per_channel |= alone.format == Format::kBlockFp8 && stored.is_per_channel();
    }
    if (mismatch != nullptr && !has_groups) {
      throw InvalidInput(text(mismatch->label(), " has type ", mismatch->dtype,
                              ", but is multiplied together with ", first.values().name, ", which has type ",
                              first.values().dtype));
    }
    // Each part of fused experts is quantised by itself, so none starts inside a block.
    const bool has_own_blocks =
        converts(first) && first.shape().rank() == 3 && kept.format == Format::kBlockFp8;
    return mismatch == nullptr && (has_own_blocks || weight.can_be_kept_in(kept, has_blocks))
               ? kept
               : ResidentType{.dtype = options_.activations};
  }

  void fill(const Weight& weight, const Piece& piece, const Matrix& out,
            const Destination& destination) override {
    const StoredWeight stored = open(piece);
    const Window whole = piece.transposed
                             ? Window{piece.from_row, out.columns(), piece.from_column, piece.rows}
                             : Window{piece.from_row, piece.rows, piece.from_column, out.columns()};
    destination.reads.push_back({{.files = &files_,
                                  .digests = digests_,
                                  .values = &stored.values(),
                                  .name = piece.name,
                                  .shape = piece.stored_shape,
                                  .declared = options_.declared,
                                  .quantization = converts(stored) ? options_.quantization : Format::kPlain,
                                  .window = whole},
                                 &weight,
                                 &piece,
                                 out});
  }

 private:
  StoredWeight open(const Piece& piece) {
    return {checkpoint_, piece.name, piece.stored_shape, options_.declared};
  }

  [[nodiscard]] bool converts(const StoredWeight& stored) const {
    if (options_.quantization == Format::kPlain || options_.quantization == stored.format()) return false;
    return is_microscaled(stored.format()) || is_projection(stored.values().name);
  }

  [[nodiscard]] Format format_of(const StoredWeight& stored) const {
    return converts(stored) ? options_.quantization : stored.format();
  }

  [[nodiscard]] ResidentType resident_type_alone(const Weight& weight, const StoredWeight& stored) const {
    // `shunter quantize` writes such a head or router in BF16.
    if (is_microscaled(options_.quantization) && format_of(stored) == Format::kBlockFp8)
      return {.dtype = DType::kBF16};
    return resident_type(weight.role, format_of(stored), stored.values().dtype, options_.activations,
                         options_.quantized_inputs);
  }

  void inspect_piece(Role role, const Piece& piece, const StoredWeight& stored) {
    const Format format = stored.format();
    const DType dtype = stored.values().dtype;
    if (role == Role::kIndices) {
      return require<InvalidInput>(format == Format::kPlain && (dtype == DType::kI32 || dtype == DType::kI64),
                                   stored.values().label(), " has type ", dtype, ", but must be I32 or I64");
    }
    if (format == Format::kPlain) require_float(stored.values());
    if (format == Format::kPlain && !converts(stored)) return;
    const std::string label = stored.values().label();
    if (const StoredTensor* scales = stored.rounded_scales(); scales && !std::exchange(has_warned_, true)) {
      log_warning(scales->label(), " has type ", scales->dtype,
                  ": INT4's scales are rounded to BF16, which moves a weight by up to 0.4%");
    }
    // Tools that quantise every linear module include the gate of a shared expert.
    const bool is_gate = role == Role::kFilter && format != Format::kPlain && stored.shape().rank() == 2;
    require<InvalidInput>(role == Role::kProjection || role == Role::kClassifier || is_gate, label,
                          " has type ", dtype, ", but must be BF16, F16 or F32");
    if (converts(stored)) {
      require<InvalidInput>(!is_microscaled(format), label, " is in ", format,
                            ", which cannot be quantised again to ", options_.quantization,
                            ": start from BF16 or block FP8");
      require_whole_groups(label, stored.shape()[-1], options_.quantization);
    } else if (stored.has_block_scales() && stored.shape().rank() == 3) {
      const int64_t first_row = piece.from_row % stored.height();
      require<InvalidInput>(first_row % kScaleBlock == 0, label, " must be split at row ", first_row,
                            ", but its scales cover ", kScaleBlock, " rows each");
    }
  }

  const TensorFiles& files_;
  Digests* digests_;
  Checkpoint checkpoint_;
  ReadOptions options_;
  bool has_warned_ = false;
};

}  // namespace

std::unique_ptr<WeightSource> stored_weights(const TensorFiles& files, Digests* digests,
                                             const ReadOptions& options) {
  return std::make_unique<StoredWeights>(files, digests, options);
}

}  // namespace shunter
