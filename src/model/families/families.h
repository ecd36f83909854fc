#pragma once

#include "checkpoint/json.h"
#include "model/layers/decoder.h"

namespace shunter {

/// Builds the model that config.json describes.
using ModelBuilder = Decoder(const Json& json, const Tree& tree);

struct Family {
  ModelBuilder* build;
  const char* draft_layers_key = "";  // The key of config.json that counts the checkpoint's own MTP layers.
  std::vector<std::string> applied_keys;  // Those that it applies, and that are refused in other families.
};

/// Looks up `model_type`. Throws InvalidInput, listing the types that are supported.
Family find_family(const Json& json);

}  // namespace shunter
