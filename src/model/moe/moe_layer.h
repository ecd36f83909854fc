#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "model/layers/mlp.h"
#include "ops/moe.h"

namespace shunter {

/// Reads the router and this rank's experts, leaving out the shared expert. The experts may be in either
/// layout that transformers saves: a module for each, or `gate_up_proj` and `down_proj` for all.
/// A router that `is_hashed` has a table of each token id's experts, and no bias.
Moe read_moe(const Module& gate, const Module& experts, const DecoderConfig& config, bool is_hashed = false);

/// The same from two tensors that hold all experts. `gate_up` has each one's gate rows, then its up rows.
Moe read_moe(const Module& gate, const Module& gate_up, const Module& down, const DecoderConfig& config);

/// Gives `op` its shared expert. A `config` with a shared width needs this after `read_moe`.
void add_shared_expert(Moe& op, const Module& mlp, const DecoderConfig& config,
                       const std::optional<Module>& gate = {});

/// The feed-forward block of a sparse layer.
class MoeLayer final : public Block {
 public:
  explicit MoeLayer(const Moe& op) : op_(op) {}

  [[nodiscard]] Matrix expert_weight() const override { return op_.experts.gate; }
  void forward(const Step& step, ResidualStream& residual) const override { moe(step, op_, residual); }

 private:
  Moe op_;
};

}  // namespace shunter
