#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/formats.h"
#include "base/tensor.h"
#include "checkpoint/json.h"

namespace shunter {

/// How a linear module's weight is stored.
struct Scheme {
  Format format = Format::kPlain;
  bool per_channel = false;  // Whether FP8 has a scale for each row.
};

/// Modules that a declaration gives one scheme.
struct ModulePattern {
  std::string pattern;  // Whole parts of a name between dots, a glob, or "re:" and a regular expression.
  Scheme scheme;
};

/// How a checkpoint says that its weights were saved. Each real tensor's own type overrules it.
struct Storage {
  DType dtype = DType::kBF16;
  // The format of the layers' linear weights. If there are several, it is the last in `Format`.
  Format format = Format::kPlain;
  std::set<Format> formats;  // All the quantised formats that are declared.
  // The formats whose weights are declared to take their input in that format too.
  std::set<Format> quantized_inputs{Format::kBlockFp8};
  // Only random weights follow these two. The first pattern that matches a module counts.
  std::vector<ModulePattern> modules;
  Scheme other_projections;
  std::optional<Json> modelopt_file;  // The contents of hf_quant_config.json, if there is one.
};

/// Reads it from `config`, or else from the folder's hf_quant_config.json. Throws InvalidInput for an unknown
/// scheme.
Storage read_storage(const std::filesystem::path& folder, const Json& config);

}  // namespace shunter
