#pragma once

#include <string>
#include <vector>

#include "checkpoint/json.h"

// The keys of config.json that no family applies. Both functions look at the top level and in `text_config`.
// A key that neither they nor the family know is left for `Json::unread_keys`.
namespace shunter {

/// Throws InvalidInput for a key that asks for arithmetic which Shunter does not have, unless it is among
/// those that the model's family has `applied`.
void refuse_unsupported_keys(const Json& config, const std::vector<std::string>& applied = {});

/// Marks as read the keys that cannot change the logits of a text.
void pass_over_harmless_keys(const Json& config);

}  // namespace shunter
