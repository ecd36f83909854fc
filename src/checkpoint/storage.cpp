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

/// For each format of the weights, whether all of them are declared to take their input in it too.
using Schemes = std::map<Format, bool>;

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

Format read_block_fp8(const Json& quantization) {
  expect_if_stated(quantization["fmt"], "e4m3");
  expect_if_stated(quantization["activation_scheme"], "dynamic");
  const Json block = quantization["weight_block_size"];
  const std::vector<Json> sides = block.items();
  const auto fits = [](const Json& side) { return side.integer(1, kLargestSize) == kFp8Block; };
  block.expect(sides.size() == 2 && fits(sides[0]) && fits(sides[1]), "Shunter supports only [128, 128]");
  // Scales that are powers of two are stored, and multiplied by, as any others are.
  quantization.pass_over({"scale_fmt", "dequantize"});
  quantization.pass_over_same_as(Json::parse(R"({"weight_per_tensor": false, "act_per_tensor": false})", ""));
  return Format::kBlockFp8;
}

Format read_compressed_format(const Json& format) {
  const std::string name = format.string();
  if (name == "mxfp8-quantized") return Format::kMxFp8;
  if (name == "mxfp4-pack-quantized") return Format::kMxFp4;
  if (name == "nvfp4-pack-quantized") return Format::kNvFp4;
  format.refuse("Shunter supports only mxfp8-quantized, mxfp4-pack-quantized and nvfp4-pack-quantized");
}

/// Checks one of the `config_groups`, and says whether it declares that inputs are rounded to `format`.
bool read_group(const Json& group, Format format) {
  const int64_t bits = is_fp4(format) ? 4 : 8;
  const Json weights = group["weights"];
  expect_if_stated(weights["type"], "float");
  expect_if_stated(weights["num_bits"], bits);
  expect_if_stated(weights["group_size"], group_size(format));
  weights["symmetric"].expect(weights["symmetric"].boolean_or(true), "Shunter has no zero points");
  // These say how the scales were found, or what the tensors' own types and shapes also tell.
  weights.pass_over({"strategy", "block_structure", "dynamic", "actorder", "observer", "observer_kwargs",
                     "scale_dtype", "zp_dtype"});
  // Activations that Shunter does not round as declared stay in BF16, which is more precise.
  group.pass_over({"targets", "input_activations", "output_activations"});
  const Json inputs = group["input_activations"];
  const auto is = [](const Json& setting, int64_t value) {
    return setting && setting.integer(1, kLargestSize) == value;
  };
  return inputs["type"] && inputs["type"].string() == "float" && is(inputs["num_bits"], bits) &&
         is(inputs["group_size"], group_size(format));
}

Schemes read_compressed_tensors(const Json& quantization) {
  const Json transforms = quantization["transform_config"]["config_groups"];
  transforms.expect(!transforms || transforms.members().empty(), "Shunter does not rotate activations");
  expect_if_stated(quantization["sparsity_config"]["format"], "dense");
  quantization.pass_over({"sparsity_config", "quantization_status", "global_compression_ratio", "version"});
  const Json overall = quantization["format"];
  Schemes schemes;
  if (const Json groups = quantization["config_groups"]) {
    for (const auto& [name, group] : groups.members()) {
      if (!group["weights"]) {
        groups.pass_over({name.c_str()});
        continue;
      }
      const Format format = read_compressed_format(group["format"] ? group["format"] : overall);
      schemes.try_emplace(format, true).first->second &= read_group(group, format);
    }
  }
  return schemes.empty() ? Schemes{{read_compressed_format(overall), false}} : schemes;
}

/// A tensor's own type says whether it is quantised, and `kv_cache_dtype` whether the KV cache is.
void pass_over_module_lists(const Json& settings) {
  settings.pass_over({"ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert",
                      "modules_to_convert", "kv_cache_scheme", "kv_cache_quant_algo"});
}

/// Checks ModelOpt's settings, and returns whether inputs are rounded to NVFP4. hf_quant_config.json nests
/// its settings, and config.json may.
bool read_modelopt(const Json& declaration) {
  const Json settings = declaration["quantization"] ? declaration["quantization"] : declaration;
  const Json algorithm = settings["quant_algo"];
  std::string name = algorithm.string();
  std::transform(name.begin(), name.end(), name.begin(),
                 [](unsigned char letter) { return std::toupper(letter); });
  algorithm.expect(name == "NVFP4" || name == "W4A16_NVFP4",
                   "of ModelOpt's formats Shunter supports only NVFP4");
  expect_if_stated(settings["group_size"], group_size(Format::kNvFp4));
  settings["has_zero_point"].expect(!settings["has_zero_point"].boolean_or(false),
                                    "Shunter has no zero points");
  settings["pre_quant_scale"].expect(!settings["pre_quant_scale"].boolean_or(false),
                                     "Shunter does not scale activations by channel");
  declaration.pass_over({"producer"});
  pass_over_module_lists(settings);
  bool rounds_inputs = name == "NVFP4";
  if (const Json groups = settings["config_groups"]) {
    for (const auto& [key, group] : groups.members()) rounds_inputs &= read_group(group, Format::kNvFp4);
  }
  return rounds_inputs;
}

Schemes read_schemes(const Json& quantization, const std::optional<Json>& beside) {
  if (!quantization)
    return beside ? Schemes{{Format::kNvFp4, read_modelopt(*beside)}} : Schemes{{Format::kPlain, false}};
  pass_over_module_lists(quantization);
  const Json method = quantization["quant_method"];
  const bool has_algorithm = quantization["quant_algo"] || quantization["quantization"];
  const std::string name = !method && has_algorithm ? "modelopt" : method.string();
  if (name == "fp8") return {{read_block_fp8(quantization), false}};
  if (name == "compressed-tensors") return read_compressed_tensors(quantization);
  method.expect(name == "modelopt" || name == "modelopt_fp4",
                "Shunter supports only fp8, compressed-tensors and modelopt");
  quantization.pass_over({"producer"});
  bool rounds_inputs = !beside || read_modelopt(*beside);
  if (has_algorithm || !beside) rounds_inputs &= read_modelopt(quantization);
  return {{Format::kNvFp4, rounds_inputs}};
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
  const Schemes schemes = read_schemes(outer_overrules ? outer : inner, storage.modelopt_file);
  storage.dtype = read_config_dtype(config["dtype"].or_else(config["torch_dtype"]));
  storage.format = schemes.begin()->first;
  storage.mixed = schemes.size() > 1;
  for (const auto& [format, rounds_inputs] : schemes) {
    if (rounds_inputs) storage.quantized_inputs.insert(format);
  }
  return storage;
}

}  // namespace shunter
