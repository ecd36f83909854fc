#pragma once

#include <cstdint>

#include "model/layers/step.h"
#include "model/weights/module.h"

namespace shunter {

/// The rows that go through a feed-forward network.
struct MlpBatch {
  Matrix input;
  Grouping grouping;  // For experts: which one each row goes through, where it is read and where written.
  Tensor out;         // [rows, hidden]
};

/// down(silu(gate(x)) * up(x)), for one network or for a stack of experts.
class GatedMlp {
 public:
  /// This rank's channels of it.
  static GatedMlp dense(const Module& mlp, int64_t hidden, int64_t width);
  /// From one module for each expert. `shape` is [experts, width, hidden].
  static GatedMlp separate_experts(const Module& experts, const Shape& shape);
  /// From two tensors that hold every expert, the first with each one's gate rows and then its up rows.
  static GatedMlp fused_experts(const Module& gate_up, const Module& down, const Shape& shape);

  [[nodiscard]] const Matrix& input_weight() const { return gate_proj_; }
  [[nodiscard]] GatedWeights weights() const { return {gate_proj_, up_proj_, down_proj_}; }
  void forward(const Step& step, const MlpBatch& batch) const;

 private:
  GatedMlp(const Module& module, const Matrix& gate, const Matrix& up, const Matrix& down);

  Matrix gate_proj_;
  Matrix up_proj_;
  Matrix down_proj_;
};

/// The feed-forward block of a dense layer.
class Mlp final : public Block {
 public:
  Mlp(const Module& mlp, const DecoderConfig& config)
      : network_(GatedMlp::dense(mlp, config.hidden, config.dense_width)) {}

  [[nodiscard]] InputForm input_form(const Step& step) const override {
    return step.prefers_fp8_input(network_.input_weight(), step.tokens()) ? InputForm::kAlsoFp8
                                                                          : InputForm::kPlain;
  }
  [[nodiscard]] Contribution forward(const Step& step, const Hidden& hidden) const override {
    const Tensor out = step.partial_buffer(hidden.values.size(1));
    network_.forward(step, {.input = hidden.preferred(), .out = out});
    return {.update = {.rows = out}, .partial = step.is_split()};
  }

 private:
  GatedMlp network_;
};

}  // namespace shunter
