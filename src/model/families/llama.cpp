#include "model/families/families.h"
#include "model/layers/gqa.h"
#include "model/layers/mlp.h"

namespace shunter {

Decoder llama(const Json& json, const Tree& tree) {
  // The first Llamas were published before these settings existed.
  DecoderConfig config = read_decoder_config(json, {.rope = {.theta = 10'000}, .kv_heads_match_heads = true});
  config.dense_width = read_width(json["intermediate_size"]);

  return {tree, config, [&](const Module& layer, int64_t /*index*/) {
            return LayerBlocks{std::make_unique<GqaAttention>(layer["self_attn"], config),
                               std::make_unique<Mlp>(layer["mlp"], config)};
          }};
}

}  // namespace shunter
