#include "model/families/families.h"

#include <map>
#include <string>

namespace shunter {

ModelBuilder deepseek_v3, deepseek_v32, deepseek_v4, glm_moe_dsa, granitemoe, kimi_k25, llama, qwen3, qwen3_5,
    qwen3_moe;

Family find_family(const Json& json) {
  const Family deepseek{deepseek_v3, "num_nextn_predict_layers"};
  const Family qwen_hybrid{qwen3_5, "mtp_num_hidden_layers"};
  const std::map<std::string, Family> families{
      {"deepseek_v3", deepseek},
      {"deepseek_v32", {deepseek_v32, deepseek.draft_layers_key, {"index_topk"}}},
      {"deepseek_v4",
       {deepseek_v4, "num_nextn_predict_layers", {"index_topk", "sliding_window", "swiglu_limit"}}},
      {"glm_moe_dsa", {glm_moe_dsa, deepseek.draft_layers_key, {"index_topk"}}},
      {"granitemoe", {granitemoe}},
      {"kimi_k2", deepseek},
      {"kimi_k25", {kimi_k25, deepseek.draft_layers_key}},
      {"llama", {llama}},
      {"qwen3", {qwen3}},
      {"qwen3_5", qwen_hybrid},
      {"qwen3_5_moe", qwen_hybrid},
      {"qwen3_5_moe_text", qwen_hybrid},
      {"qwen3_5_text", qwen_hybrid},
      {"qwen3_moe", {qwen3_moe}},
  };
  const Json type = json["model_type"];
  std::string known;
  for (const auto& [name, family] : families) {
    if (name == type.string()) return family;
    known += (known.empty() ? "" : ", ") + name;
  }
  type.refuse("Shunter supports only " + known);
}

}  // namespace shunter
