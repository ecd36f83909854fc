#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "model/layers/mlp.h"

namespace shunter {

/// Chooses each token's experts.
class Router {
 public:
  Router(const Module& gate, const DecoderConfig& config);

  [[nodiscard]] const ExpertsConfig& config() const { return config_; }
  /// Queues the scores, and returns the op that chooses from them, without its grouping.
  [[nodiscard]] Route score(const Step& step, const Hidden& hidden) const;
  [[nodiscard]] bool fuses(const Step& step) const { return step.ops.fuses(weight_, step.tokens(), 1); }

 private:
  ExpertsConfig config_;
  Matrix weight_;
  Tensor bias_;
};

/// The expert that every token goes through.
class SharedExpert {
 public:
  /// With a `gate`, each token's result is scaled by the sigmoid of its product with that.
  SharedExpert(const Module& mlp, const DecoderConfig& config, const std::optional<Module>& gate = {});

  [[nodiscard]] Tensor forward(const Step& step, const Hidden& hidden) const;
  [[nodiscard]] GatedWeights weights() const { return network_.weights(); }
  [[nodiscard]] const Tensor& gate() const { return gate_; }

 private:
  GatedMlp network_;
  Tensor gate_;
};

/// The feed-forward block of a sparse layer.
class Moe final : public Block {
 public:
  Moe(const Router& router, const GatedMlp& experts, const std::optional<SharedExpert>& shared_expert = {})
      : router_(router), experts_(experts), shared_expert_(shared_expert) {}

  [[nodiscard]] Matrix expert_weight() const override { return experts_.input_weight(); }
  [[nodiscard]] InputForm input_form(const Step& step) const override;
  [[nodiscard]] Contribution forward(const Step& step, const Hidden& hidden) const override;

 private:
  /// The experts that a token goes through, the shared one included.
  [[nodiscard]] int64_t choices() const { return router_.config().top_k + (shared_expert_ ? 1 : 0); }
  /// Whether `FusedMoe` takes the step.
  [[nodiscard]] bool fuses(const Step& step) const;
  [[nodiscard]] Route score_for_own_experts(const Step& step, const Hidden& hidden) const;
  [[nodiscard]] Contribution run_fused(const Step& step, const Hidden& hidden) const;
  [[nodiscard]] Contribution run_where_tokens_are(const Step& step, const Hidden& hidden) const;
  [[nodiscard]] Contribution send_to_experts(const Step& step, const Hidden& hidden) const;
  /// On the tokens that other ranks sent, each row like those of `sent`.
  void serve_experts(const Step& step, Format sent) const;
  /// Absent if the layer has none.
  [[nodiscard]] Tensor run_shared_expert(const Step& step, const Hidden& hidden) const {
    return shared_expert_ ? shared_expert_->forward(step, hidden) : Tensor();
  }

  Router router_;
  GatedMlp experts_;
  std::optional<SharedExpert> shared_expert_;
};

/// What the tokens for experts with this input weight go between replicas in.
Format travel_format(const Ops& ops, const Matrix& weight, const DpMetadata& dp_metadata, int64_t top_k,
                     const Layout& layout);

/// [experts, width, hidden]
Shape experts_shape(const DecoderConfig& config);

/// Reads an `experts` module in either of the layouts that transformers saves.
GatedMlp read_experts(const Module& experts, const DecoderConfig& config);

}  // namespace shunter
