#pragma once

#include <cstdint>

#include "model/layers/block.h"
#include "model/weights/module.h"

namespace shunter {

/// Throws InvalidInput, naming `module`, if gate and up differ in type, since one GEMM multiplies by both.
GatedWeights checked_mlp(const Module& module, const GatedWeights& weights);

/// Reads this TP rank's channels of a dense network. Each matrix lies in its part of `room`, if it fits.
GatedWeights read_mlp(const Module& mlp, const DecoderConfig& config, int64_t width,
                      const GatedWeights& room = {});

/// The feed-forward block of a dense layer.
class Mlp final : public Block {
 public:
  Mlp(const Module& mlp, const DecoderConfig& config) : weights_(read_mlp(mlp, config, config.dense_width)) {}

  void forward(const Step& step, ResidualStream& residual) const override {
    gated_mlp(step, weights_, {.input = residual.normed(), .residual = &residual});
  }

 private:
  GatedWeights weights_;
};

}  // namespace shunter
