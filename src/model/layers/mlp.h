#pragma once

#include <cstdint>

#include "model/layers/step.h"
#include "model/weights/module.h"

namespace shunter {

/// The rows that go through a feed-forward network.
struct MlpBatch {
  Matrix input;
  int64_t rows = 0;
  Grouping grouping;  // For experts: which one each row goes through, where it is read and where written.
};

/// down(silu(gate(x)) * up(x)), for one network or for a stack of experts.
class GatedMlp {
 public:
  static GatedMlp dense(const Module& mlp, int64_t hidden, int64_t width);
  /// From one module for each expert. `shape` is [experts, width, hidden].
  static GatedMlp separate_experts(const Module& experts, const Shape& shape);
  /// From two tensors that hold every expert, the first with each one's gate rows and then its up rows.
  static GatedMlp fused_experts(const Module& gate_up, const Module& down, const Shape& shape);

  [[nodiscard]] bool prefers_fp8_input(const Step& step, int64_t rows) const;
  /// [batch.rows, hidden]
  [[nodiscard]] Tensor forward(const Step& step, const MlpBatch& batch) const;

 private:
  GatedMlp(const Module& module, const Matrix& gate, const Matrix& up, const Matrix& down);

  Matrix gate_proj_;
  Matrix up_proj_;
  Matrix down_proj_;
};

/// The feed-forward block of a dense layer.
class Mlp final : public Block {
 public:
  Mlp(const Module& mlp, int64_t hidden, int64_t width) : network_(GatedMlp::dense(mlp, hidden, width)) {}

  [[nodiscard]] bool prefers_fp8_input(const Step& step) const override {
    return network_.prefers_fp8_input(step, step.tokens());
  }
  [[nodiscard]] Update forward(const Step& step, const Hidden& hidden) const override {
    return {.rows = network_.forward(step, {.input = hidden.preferred(), .rows = step.tokens()})};
  }

 private:
  GatedMlp network_;
};

}  // namespace shunter
