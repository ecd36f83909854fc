#include "model/model_files.h"

#include <system_error>

#include "base/log.h"
#include "checkpoint/config.h"
#include "checkpoint/config_keys.h"
#include "model/families/families.h"

namespace shunter {
namespace {

/// A config that is 16 MiB of keys must not flood the log.
constexpr size_t kMostListedKeys = 100;

void warn_of_unread_keys(const std::optional<Json>& json, const std::string& whose, const std::string& what,
                         std::vector<std::string>& warnings) {
  if (!json) return;
  const std::vector<std::string> keys = json->unread_keys();
  if (keys.empty()) return;
  std::string line = text(whose, json->file(), ": ", what, ": ", keys.front());
  for (size_t index = 1; index < std::min(keys.size(), kMostListedKeys); ++index) line += ", " + keys[index];
  if (keys.size() > kMostListedKeys) line += text(" and ", keys.size() - kMostListedKeys, " more");
  warnings.push_back(line);
}

}  // namespace

ModelFiles::ModelFiles(const std::filesystem::path& folder, std::string_view overrides)
    : config(read_config(folder, overrides)) {
  // An unsupported family is a clearer cause than its unsupported format or tensors.
  const Family family = find_family(config);
  storage = read_storage(folder, config);
  refuse_unsupported_keys(config, family.applied_keys);
  pass_over_harmless_keys(config);
}

void ModelFiles::open_draft(const std::filesystem::path& folder, bool hashed, Seconds timeout) {
  draft_weights = std::make_unique<WeightFiles>(folder, hashed, timeout);
  std::error_code ignored;
  if (!std::filesystem::exists(folder / "config.json", ignored)) return;
  // The layer is built from the model's settings. A draft that this spoils is rejected, so nothing in its own
  // config is refused.
  try {
    const Json own = read_config(folder);
    pass_over_harmless_keys(own);
    for (const Json& level : {own, text_config(own)}) {
      level.pass_over({"num_hidden_layers", "layer_types"});
      level.pass_over_same_as(config);
      level.pass_over_same_as(text_config(config));
    }
    draft_storage = read_storage(folder, own);
    draft_config = own;
  } catch (const InvalidInput& error) {
    log_warning("ignoring the draft model's config: ", error.what());
  }
}

std::vector<const WeightFiles*> ModelFiles::all_weights() const {
  std::vector<const WeightFiles*> all{weights.get(), draft_weights.get()};
  std::erase(all, nullptr);
  return all;
}

size_t ModelFiles::config_checksum() const {
  size_t checksum = config.checksum() + (storage.modelopt_file ? storage.modelopt_file->checksum() : 0);
  // These formats are all that an MTP layer's own config changes.
  for (const Format format : draft_storage.quantized_inputs)
    checksum += size_t{1} << static_cast<int>(format);
  return checksum;
}

std::vector<std::string> ModelFiles::unknown_key_warnings() const {
  const std::string unknown = "ignoring unknown keys";
  const std::string draft = "the draft model's ";
  std::vector<std::string> warnings;
  warn_of_unread_keys(config, "", unknown, warnings);
  warn_of_unread_keys(storage.modelopt_file, "", unknown, warnings);
  warn_of_unread_keys(draft_config, draft, "ignoring keys that differ from the served model's", warnings);
  warn_of_unread_keys(draft_storage.modelopt_file, draft, unknown, warnings);
  return warnings;
}

void ModelFiles::require_unchanged() const {
  for (const WeightFiles* files : all_weights()) files->tensors.require_unchanged();
  for (const std::optional<Json>& json :
       {std::optional(config), storage.modelopt_file, draft_config, draft_storage.modelopt_file}) {
    if (json) json->require_unchanged();
  }
}

}  // namespace shunter
