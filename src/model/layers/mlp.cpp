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

GatedWeights read_mlp(const Module& mlp, int64_t hidden, int64_t width, const GatedWeights& room) {
  const Share channels = mlp.shard().channels(width);
  return checked_mlp(mlp, {mlp["gate_proj"].part_of_matrix(channels, Share::all(hidden), room.gate),
                           mlp["up_proj"].part_of_matrix(channels, Share::all(hidden), room.up),
                           mlp["down_proj"].part_of_matrix(Share::all(hidden), channels, room.down)});
}

}  // namespace shunter
