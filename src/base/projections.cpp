#include <algorithm>

#include "base/quantize.h"

namespace shunter {
namespace {

constexpr std::string_view kSuffix = ".weight";

/// The quantised modules, in groups that each read the same input.
const auto& projections() {
  static const std::vector<std::vector<std::string_view>> groups{
      {"q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"},
      {"gate_proj", "up_proj"},
      {"in_proj_qkv", "in_proj_z"},
      {"q_b_proj"},
      {"kv_b_proj"},
      {"o_proj"},
      {"out_proj"},
      {"down_proj"},
      {"gate_up_proj"},
      {"input_linear"},
      {"output_linear"},
      // DeepSeek-V4's names. The first is also that of an indexer's queries.
      {"wq_b"},
      {"wq_a", "wkv"},
      {"wo_a"},
      {"wo_b"},
      {"w1", "w3"},
      {"w2"},
      {"e_proj"},
      {"h_proj"},
  };
  return groups;
}

std::string_view module_of(std::string_view name) {
  if (name.ends_with(kSuffix)) name.remove_suffix(kSuffix.size());
  return name.substr(name.rfind('.') + 1);
}

std::vector<std::string_view> group_of(std::string_view name) {
  for (const auto& group : projections()) {
    if (std::count(group.begin(), group.end(), module_of(name)) > 0) return group;
  }
  return {};
}

}  // namespace

bool is_projection(std::string_view name) {
  // Publishers quantise neither vision towers nor DeepSeek-V4's compressors.
  for (const char* part : {"visual.", "vision_tower.", "compressor."}) {
    if (name.find(part) != std::string_view::npos) return false;
  }
  return !group_of(name).empty();
}

std::vector<std::string> sharing_global_scale(const std::string& name) {
  const std::string_view own = module_of(name);
  std::vector<std::string> names;
  for (const std::string_view module : group_of(name))
    names.push_back(std::string(name).replace(own.data() - name.data(), own.size(), module));
  return names.empty() ? std::vector{name} : names;
}

}  // namespace shunter
