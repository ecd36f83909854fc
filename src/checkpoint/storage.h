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
  // The format of the layers' linear weights. If there are several, it is the first in `Format`.
  Format format = Format::kPlain;
  bool mixed = false;  // Whether the checkpoint names several formats.
  // The microscaled formats whose weights are declared to take their input in that format too.
  std::set<Format> quantized_inputs;
  std::optional<Json> modelopt_file;  // The contents of hf_quant_config.json, if there is one.
};

/// Reads it from `config`, or else from the folder's hf_quant_config.json. Throws InvalidInput for an unknown
/// scheme.
Storage read_storage(const std::filesystem::path& folder, const Json& config);

}  // namespace shunter
