#pragma once

#include "checkpoint/json.h"
#include "model/layers/decoder.h"

namespace shunter {

/// Builds the model that config.json describes.
using Family = Decoder(const Json& json, const Tree& tree);

Family deepseek_v3;
Family granitemoe;
Family llama;
Family qwen3;
Family qwen3_5;
Family qwen3_moe;

/// Goes by `model_type`. Throws InvalidInput, listing those that are supported.
Family& find_family(const Json& json);

}  // namespace shunter
