#include "model/families/families.h"
#include "model/layers/gqa.h"
#include "model/layers/mlp.h"

namespace shunter {

Decoder qwen3(const Json& json, const Tree& tree) {
  DecoderConfig config = read_decoder_config(json, {.head_dim = 128});
  config.attention.head_norms = true;
  config.dense_width = read_width(json["intermediate_size"]);

  return {tree, config, [&](const Module& layer, int64_t /*index*/) {
            return LayerBlocks{std::make_unique<GqaAttention>(layer["self_attn"], config),
                               std::make_unique<Mlp>(layer["mlp"], config)};
          }};
}

}  // namespace shunter
