#pragma once

#include <filesystem>
#include <optional>
#include <set>

#include "base/formats.h"
#include "base/tensor.h"
#include "checkpoint/json.h"

namespace shunter {

/// How a checkpoint says that its weights were saved. Each real tensor's own type overrules it.
struct Storage {
  DType dtype = DType::kBF16;
  Format format = Format::kPlain;  // Of the projections inside the layers. Of several, the first in `Format`.
  bool mixed = false;              // Whether it names several.
  // The microscaled formats whose weights are declared to take their input in that format too.
  std::set<Format> quantized_inputs;
  std::optional<Json> modelopt_file;  // hf_quant_config.json
};

/// From `config`, or else from the folder's hf_quant_config.json. Throws InvalidInput for an unknown scheme.
Storage read_storage(const std::filesystem::path& folder, const Json& config);

}  // namespace shunter
