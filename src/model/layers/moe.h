#pragma once

#include "checkpoint/config.h"
#include "model/layers/mlp.h"

namespace shunter {

/// Chooses each token's experts.
class Router {
 public:
  Router(const Module& gate, const DecoderConfig& config);

  [[nodiscard]] int64_t top_k() const { return config_.top_k; }
  [[nodiscard]] Route select(const Step& step, const Tensor& hidden) const;

 private:
  ExpertsConfig config_;
  Matrix weight_;
};

/// The feed-forward block of a sparse layer.
class Moe final : public Block {
 public:
  Moe(const Router& router, const GatedMlp& experts) : router_(router), experts_(experts) {}

  [[nodiscard]] bool prefers_fp8_input(const Step& step) const override;
  [[nodiscard]] Update forward(const Step& step, const Hidden& hidden) const override;

 private:
  Router router_;
  GatedMlp experts_;
};

/// [experts, width, hidden]
Shape experts_shape(const DecoderConfig& config);

/// Reads an `experts` module in either of the layouts that transformers saves.
GatedMlp read_experts(const Module& experts, const DecoderConfig& config);

}  // namespace shunter
