#include "checkpoint/storage.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <system_error>

namespace shunter {
namespace {

constexpr int64_t kLargestQuantConfig = int64_t{16} << 20;
constexpr int64_t kLargestSize = int64_t{1} << 17;
constexpr int64_t kFp8Block = 128;

/// What has been read of a checkpoint's declarations.
struct Declared {
  void add(Format format, bool rounds_inputs) {
    formats.try_emplace(format, true).first->second &= rounds_inputs;
  }

  std::map<Format, bool> formats;  // Whether all weights of a format take their input in it too.
  std::vector<ModulePattern> excluded;
  std::vector<ModulePattern> targets;
  Scheme others;
};

DType read_config_dtype(const Json& dtype) {
  if (!dtype || dtype.string() == "bfloat16") return DType::kBF16;
  if (dtype.string() == "float16") return DType::kF16;
  if (dtype.string() == "float32") return DType::kF32;
  dtype.refuse("Shunter supports only bfloat16, float16 and float32");
}

void expect_if_stated(const Json& setting, const std::string& value) {
  setting.expect(!setting || setting.string() == value, "Shunter supports only ", value);
}

void expect_if_stated(const Json& setting, int64_t value) {
  setting.expect(!setting || setting.integer(1, kLargestSize) == value, "must be ", value, " in this format");
}

void expect_fp8_block(const Json& block) {
  const std::vector<Json> sides = block.items();
  const auto fits = [](const Json& side) { return side.integer(1, kLargestSize) == kFp8Block; };
  block.expect(sides.size() == 2 && fits(sides[0]) && fits(sides[1]), "Shunter supports only [128, 128]");
}

/// A tensor's own type says whether it is quantised, and `kv_cache_dtype` whether the KV cache is.
void read_module_lists(const Json& settings, Declared& declared) {
  for (const char* key : {"ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert"}) {
    for (const Json& pattern : settings[key].items()) declared.excluded.push_back({pattern.string()});
    settings.pass_over({key});
  }
  settings.pass_over({"modules_to_convert", "kv_cache_scheme", "kv_cache_quant_algo"});
}

/// DeepSeek-V4 keeps its routed experts in MXFP4, among weights in block FP8.
void read_expert_dtype(const Json& dtype, Declared& declared) {
  if (!dtype || dtype.string() == "fp8") return;
  dtype.expect(dtype.string() == "fp4", "Shunter supports only fp4 and fp8");
  declared.add(Format::kMxFp4, false);
  declared.targets.push_back({"experts", {Format::kMxFp4}});
}

/// Without a block size, each tensor has one scale.
void read_fp8(const Json& quantization, Declared& declared) {
  expect_if_stated(quantization["fmt"], "e4m3");
  // Shunter scales each 128 activations dynamically, which never clips as a static scale may.
  const Json activations = quantization["activation_scheme"];
  activations.expect(!activations || activations.string() == "dynamic" || activations.string() == "static",
                     "Shunter supports only dynamic and static");
  if (const Json block = quantization["weight_block_size"]) expect_fp8_block(block);
  // Scales that are powers of two are multiplied by as any others are.
  quantization.pass_over({"scale_fmt", "dequantize"});
  quantization.pass_over_same_as(Json::parse(R"({"weight_per_tensor": false, "act_per_tensor": false})", ""));
  declared.add(Format::kBlockFp8, true);
  declared.others = {Format::kBlockFp8};
}

Format read_compressed_format(const Json& format) {
  const std::string name = format.string();
  if (name == "float-quantized" || name == "naive-quantized") return Format::kBlockFp8;
  if (name == "mxfp8-quantized") return Format::kMxFp8;
  if (name == "mxfp4-pack-quantized") return Format::kMxFp4;
  if (name == "nvfp4-pack-quantized") return Format::kNvFp4;
  if (name == "pack-quantized") return Format::kInt4;
  format.refuse(
      "Shunter supports only float-quantized, naive-quantized, pack-quantized, mxfp8-quantized, "
      "mxfp4-pack-quantized and nvfp4-pack-quantized");
}

/// Returns whether each row has a scale.
bool read_fp8_strategy(const Json& weights) {
  const Json strategy = weights["strategy"];
  const std::string name = strategy ? strategy.string() : "tensor";
  strategy.expect(name == "tensor" || name == "channel" || name == "block",
                  "for FP8 Shunter supports only tensor, channel and block");
  if (name == "block") expect_fp8_block(weights["block_structure"]);
  weights.pass_over({"group_size"});
  return name == "channel";
}

void read_int4_strategy(const Json& weights) {
  const Json strategy = weights["strategy"];
  const std::string name = strategy ? strategy.string() : "group";
  strategy.expect(name == "group" || name == "channel", "for INT4 Shunter supports only group and channel");
  const Json size = weights["group_size"];
  const int64_t values = size ? size.integer(-1, kLargestSize) : -1;  // -1 stands for a whole row.
  size.expect(values == -1 || (values >= group_size(Format::kInt4) && (values & (values - 1)) == 0),
              "must be a power of two of at least ", group_size(Format::kInt4));
  // Ordering by `weight` changes only how the codes were chosen. The other kinds reorder a row's groups.
  const Json order = weights["actorder"];
  order.expect(
      order.is_string() ? order.string() == "weight" || order.string() == "static" : !order.boolean_or(false),
      "Shunter's groups are consecutive columns, as with \"weight\" or \"static\"");
}

/// Checks one of the `config_groups`, and returns its scheme.
Scheme read_group(const Json& group, Format format, Declared& declared) {
  const int64_t bits = is_4bit(format) ? 4 : 8;
  const Json weights = group["weights"];
  expect_if_stated(weights["type"], format == Format::kInt4 ? "int" : "float");
  expect_if_stated(weights["num_bits"], bits);
  weights["symmetric"].expect(weights["symmetric"].boolean_or(true), "Shunter has no zero points");
  Scheme scheme{format};
  if (format == Format::kBlockFp8) {
    scheme.per_channel = read_fp8_strategy(weights);
  } else if (format == Format::kInt4) {
    read_int4_strategy(weights);
  } else {
    expect_if_stated(weights["group_size"], group_size(format));
  }
  // These say how the scales were found, or what the tensors' own types and shapes also tell.
  weights.pass_over({"strategy", "block_structure", "dynamic", "actorder", "observer", "observer_kwargs",
                     "scale_dtype", "zp_dtype"});
  // Activations that Shunter does not round as declared stay in BF16, which is more precise.
  group.pass_over({"targets", "input_activations", "output_activations"});
  const Json inputs = group["input_activations"];
  const auto is = [](const Json& setting, int64_t value) {
    return setting && setting.integer(-1, kLargestSize) == value;
  };
  declared.add(format, format != Format::kInt4 && inputs["type"] && inputs["type"].string() == "float" &&
                           is(inputs["num_bits"], bits) &&
                           (!is_microscaled(format) || is(inputs["group_size"], group_size(format))));
  return scheme;
}

/// A target may name a class of modules, such as Linear.
void read_targets(const Json& group, const Scheme& scheme, Declared& declared) {
  const std::vector<Json> targets = group["targets"].items();
  bool takes_others = targets.empty();
  for (const Json& target : targets) {
    const std::string pattern = target.string();
    const bool is_class = std::isupper(static_cast<unsigned char>(pattern[0])) != 0;
    if (!is_class) declared.targets.push_back({pattern, scheme});
    takes_others |= is_class;
  }
  if (takes_others && declared.others.format == Format::kPlain) declared.others = scheme;
}

void read_compressed_tensors(const Json& quantization, Declared& declared) {
  const Json transforms = quantization["transform_config"]["config_groups"];
  transforms.expect(!transforms || transforms.members().empty(), "Shunter does not rotate activations");
  expect_if_stated(quantization["sparsity_config"]["format"], "dense");
  quantization.pass_over({"sparsity_config", "quantization_status", "global_compression_ratio", "version"});
  const Json overall = quantization["format"];
  if (const Json groups = quantization["config_groups"]) {
    for (const auto& [name, group] : groups.members()) {
      if (!group["weights"]) {
        groups.pass_over({name.c_str()});
        continue;
      }
      const Format format = read_compressed_format(group["format"] ? group["format"] : overall);
      read_targets(group, read_group(group, format, declared), declared);
    }
  }
  if (!declared.formats.empty()) return;
  declared.others = {read_compressed_format(overall)};
  declared.add(declared.others.format, false);
}

std::string read_upper_case(const Json& setting) {
  std::string name = setting.string();
  std::transform(name.begin(), name.end(), name.begin(),
                 [](unsigned char letter) { return std::toupper(letter); });
  return name;
}

/// `settings` are those of the whole model, or of one of its `quantized_layers`.
Scheme read_modelopt_algorithm(const Json& settings, Declared& declared) {
  static const std::map<std::string, Scheme> schemes{{"FP8", {Format::kBlockFp8}},
                                                     {"W8A16_FP8", {Format::kBlockFp8}},
                                                     {"FP8_PER_CHANNEL_PER_TOKEN", {Format::kBlockFp8, true}},
                                                     {"MXFP8", {Format::kMxFp8}},
                                                     {"NVFP4", {Format::kNvFp4}},
                                                     {"W4A16_NVFP4", {Format::kNvFp4}}};
  const Json algorithm = settings["quant_algo"];
  const auto found = schemes.find(read_upper_case(algorithm));
  algorithm.expect(found != schemes.end(),
                   "of ModelOpt's formats Shunter supports only FP8, FP8_PER_CHANNEL_PER_TOKEN, W8A16_FP8, "
                   "MXFP8, NVFP4 and W4A16_NVFP4, alone or in MIXED_PRECISION");
  const auto& [name, scheme] = *found;
  if (is_microscaled(scheme.format)) expect_if_stated(settings["group_size"], group_size(scheme.format));
  settings.pass_over({"group_size"});
  settings["has_zero_point"].expect(!settings["has_zero_point"].boolean_or(false),
                                    "Shunter has no zero points");
  settings["pre_quant_scale"].expect(!settings["pre_quant_scale"].boolean_or(false),
                                     "Shunter does not scale activations by channel");
  declared.add(scheme.format, name.find("A16") == std::string::npos);
  return scheme;
}

/// hf_quant_config.json nests its settings, and config.json may.
void read_modelopt(const Json& declaration, Declared& declared) {
  const Json settings = declaration["quantization"] ? declaration["quantization"] : declaration;
  declaration.pass_over({"producer"});
  read_module_lists(settings, declared);
  if (read_upper_case(settings["quant_algo"]) == "MIXED_PRECISION") {
    for (const auto& [module, layer] : settings["quantized_layers"].members())
      declared.targets.push_back({module, read_modelopt_algorithm(layer, declared)});
    settings.pass_over({"config_groups", "group_size"});  // They only sum up the layers' settings.
    return;
  }
  declared.others = read_modelopt_algorithm(settings, declared);
  if (const Json groups = settings["config_groups"]) {
    for (const auto& [key, group] : groups.members()) read_group(group, declared.others.format, declared);
  }
}

void read_declaration(const Json& config, const Json& quantization, const std::optional<Json>& beside,
                      Declared& declared) {
  if (!quantization) {
    if (beside) read_modelopt(*beside, declared);
    return;
  }
  read_module_lists(quantization, declared);
  const Json method = quantization["quant_method"];
  const bool has_algorithm = quantization["quant_algo"] || quantization["quantization"];
  const std::string name = !method && has_algorithm ? "modelopt" : method.string();
  if (name == "fp8") {
    read_expert_dtype(config["expert_dtype"].or_else(quantization["expert_dtype"]), declared);
    return read_fp8(quantization, declared);
  }
  if (name == "compressed-tensors") return read_compressed_tensors(quantization, declared);
  method.expect(name == "modelopt" || name == "modelopt_fp4" || name == "modelopt_mixed",
                "Shunter supports only fp8, compressed-tensors and modelopt");
  quantization.pass_over({"producer"});
  if (beside) read_modelopt(*beside, declared);
  if (has_algorithm || !beside) read_modelopt(quantization, declared);
}

}  // namespace

Storage read_storage(const std::filesystem::path& folder, const Json& config) {
  const std::filesystem::path path = folder / "hf_quant_config.json";
  std::error_code ignored;
  Storage storage;
  if (std::filesystem::exists(std::filesystem::symlink_status(path, ignored)))
    storage.modelopt_file = Json::read(path, kLargestQuantConfig);
  const Json outer = config["quantization_config"];
  const Json inner = config["text_config"]["quantization_config"];
  const bool outer_overrules = outer && (!inner || outer.checksum() != inner.checksum());
  Declared declared;
  read_declaration(config, outer_overrules ? outer : inner, storage.modelopt_file, declared);
  config.pass_over({"expert_dtype"});  // A checkpoint that was converted to another format keeps it.
  storage.dtype = read_config_dtype(config["dtype"].or_else(config["torch_dtype"]));
  for (const auto& [format, rounds_inputs] : declared.formats) {
    storage.format = format;
    storage.formats.insert(format);
    storage.quantized_inputs.erase(format);
    if (rounds_inputs) storage.quantized_inputs.insert(format);
  }
  storage.modules = std::move(declared.excluded);
  storage.modules.insert(storage.modules.end(), declared.targets.begin(), declared.targets.end());
  storage.other_projections = declared.others;
  return storage;
}

}  // namespace shunter
