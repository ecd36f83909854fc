#include "model/layers/mlp.h"

#include "base/format_names.h"

namespace shunter {

GatedWeights checked_mlp(const Module& module, const GatedWeights& weights) {
  const auto type_of = [](const Matrix& weight) {
    return is_microscaled(weight.format()) ? text(weight.format()) : text(weight.values.dtype());
  };
  require<InvalidInput>(type_of(weights.gate) == type_of(weights.up), module.path(), ": gate_proj has type ",
                        type_of(weights.gate), ", but is multiplied together with up_proj, which has type ",
                        type_of(weights.up));
  return weights;
}

GatedWeights read_mlp(const Module& mlp, const DecoderConfig& config, int64_t width,
                      const GatedWeights& room) {
  const Share channels = mlp.shard().channels(width);
  const Share hidden = Share::all(config.hidden);
  return checked_mlp(
      mlp, {mlp[config.names.gate].part_of_matrix(channels, hidden, room.gate),
            mlp[config.names.up].part_of_matrix(channels, hidden, room.up),
            mlp[config.names.down].part_of_matrix(hidden, channels, room.down), config.experts.swiglu_limit});
}

}  // namespace shunter
