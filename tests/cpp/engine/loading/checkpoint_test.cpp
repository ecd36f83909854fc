#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <limits>
#include <random>
#include <thread>

#include "base/check.h"
#include "base/integers.h"
#include "engine/support/fixtures.h"
#include "model/model.h"

namespace shunter {
namespace {

using testing::AllOf;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;

constexpr const char* kGate = "model.layers.1.mlp.gate.weight";
constexpr const char* kKeys = "model.layers.0.self_attn.k_proj.weight";

/// Makes a weight FP8, under scales that are powers of two and differ between neighbouring blocks.
void quantize(Tensors& tensors, const std::string& name, DType scale_type = DType::kF32) {
  TestTensor& weight = tensors.at(name);
  const int64_t rows = weight.shape[-2];
  const int64_t columns = weight.shape[-1];
  const int64_t down = ceil_div(rows, 128);
  const int64_t across = ceil_div(columns, 128);
  const Shape shape = weight.shape.rank() == 3 ? Shape{weight.shape[0], down, across} : Shape{down, across};
  std::vector<float> scales(shape.elements());
  for (size_t block = 0; block < scales.size(); ++block)
    scales[block] = 1.0F / static_cast<float>(8 << block % 7);
  for (int64_t index = 0; index < weight.shape.elements(); ++index) {
    const int64_t row = index / columns;
    weight.values[index] /= scales[(row / rows * down + row % rows / 128) * across + index % columns / 128];
  }
  weight.dtype = DType::kFP8;
  tensors[name + "_scale_inv"] = {scale_type, shape, scales};
}

Tensors quantized(const Tensors& plain, DType scale_type) {
  Tensors tensors = plain;
  for (const auto& [name, tensor] : plain) {
    if (name.find("_proj") != std::string::npos) quantize(tensors, name, scale_type);
  }
  return tensors;
}

Tensors with_fused_experts(Tensors tensors) {
  for (const std::string experts : {"model.layers.0.mlp.experts.", "model.layers.1.mlp.experts."}) {
    auto& gate_up = tensors[experts + "gate_up_proj"] = {DType::kBF16, {4, 256, 144}};
    auto& down = tensors[experts + "down_proj"] = {DType::kBF16, {4, 144, 128}};
    for (int expert = 0; expert < 4; ++expert) {
      for (const auto& [part, fused] : {std::pair{"gate", &gate_up}, {"up", &gate_up}, {"down", &down}}) {
        const auto values = tensors.extract(text(experts, expert, '.', part, "_proj.weight")).mapped().values;
        fused->values.insert(fused->values.end(), values.begin(), values.end());
      }
    }
  }
  return tensors;
}

/// An MTP layer for `small_weights`.
Tensors draft_weights(const Tensors& model) {
  const TestTensor& norm = model.at("model.norm.weight");
  Tensors draft{{"mtp.pre_fc_norm_embedding.weight", norm},
                {"mtp.pre_fc_norm_hidden.weight", norm},
                {"mtp.norm.weight", norm},
                {"mtp.fc.weight", {DType::kBF16, {144, 288}, std::vector(size_t{144} * 288, 0.01F)}}};
  for (const auto& [name, tensor] : model) {
    if (name.starts_with("model.layers.0.")) draft["mtp" + name.substr(name.find('.'))] = tensor;
  }
  return draft;
}

Tensors with_one_element_changed(Tensors tensors, const std::string& name, size_t index) {
  float& value = tensors.at(name).values.at(index);
  value = value == 1 ? 2 : 1;
  return tensors;
}

/// What a prefiller tells decoders about its weights.
std::string identity(EngineOptions options) {
  options.role = EngineRole::kPrefill;
  options.transport = "local";
  const Engine engine(options);
  for (const std::string& setting : engine.info().handoff_settings) {
    if (setting.starts_with("weights")) return setting;
  }
  throw Error("no hand-off setting is about the weights");
}

/// Starts a server of two nodes, and gives the `outcome` of each.
std::array<std::string, 2> on_two_nodes(std::array<EngineOptions, 2> nodes,
                                        const std::function<std::string(const EngineOptions&)>& outcome) {
  const ReservedPort port;
  for (int node = 0; node < 2; ++node) {
    nodes.at(node).nnodes = nodes.at(node).data_parallel_size = 2;
    nodes.at(node).node_rank = node;
    nodes.at(node).master_port = port.number;
  }
  std::future<std::string> second = std::async(std::launch::async, outcome, nodes[1]);
  return {outcome(nodes[0]), second.get()};
}

void load(ModelPlan& plan, const Progress& progress = {}) {
  const std::unique_ptr<Device> device = open_cpu(1);
  const std::unique_ptr<Stream> stream = device->create_stream();
  WeightLoader loader({});
  plan.load(loader, *device, *stream, *create_ops(*device, *stream), progress);
}

class Checkpoint : public testing::Test {
 protected:
  EngineOptions saved(const Tensors& weights) {
    folder.write("model.safetensors", safetensors_bytes(weights));
    return folder.options();
  }

  /// Deals the tensors out to two shards.
  void save_shards() {
    std::map<std::string, Tensors> shards;
    for (const auto& [name, tensor] : tensors) {
      const std::string file = text("part-", index.size() % 2, ".safetensors");
      shards[file][name] = tensor;
      index[name] = text('"', file, '"');
    }
    for (const auto& [file, shard] : shards) folder.write(file, safetensors_bytes(shard));
  }

  EngineOptions indexed() {
    folder.write("model.safetensors.index.json", json_object({{"weight_map", json_object(index)}}));
    return folder.options();
  }

  ModelFolder folder;
  Tensors tensors = small_weights();
  Members index;
};

TEST_F(Checkpoint, EveryFormatAndLayoutGivesTheSameOutput) {
  const auto same = Pointwise(FloatNear(1e-4F), fingerprint(saved(tensors)));
  EXPECT_THAT(fingerprint(saved(with_fused_experts(tensors))), same);
  EXPECT_THAT(fingerprint(saved(quantized(with_fused_experts(tensors), DType::kF32))), same);
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    EXPECT_THAT(fingerprint(saved(quantized(tensors, dtype))), same) << dtype << " scales";
    for (auto& [name, tensor] : tensors) tensor.dtype = dtype;
    EXPECT_THAT(fingerprint(saved(tensors)), same) << dtype;
  }
  tensors.at(kKeys).values.swap(tensors.at("model.layers.0.self_attn.v_proj.weight").values);
  EXPECT_THAT(fingerprint(saved(tensors)), testing::Not(same));
}

TEST_F(Checkpoint, ShardsGiveTheSameOutputWithOrWithoutAnIndex) {
  save_shards();
  const auto unindexed = fingerprint(folder.options());
  EXPECT_EQ(fingerprint(indexed()), unindexed);
  EXPECT_EQ(fingerprint(saved(tensors)), unindexed);
}

TEST_F(Checkpoint, AnIndexMayAddFilesToTheSingleOne) {
  const auto whole = fingerprint(saved(tensors));
  for (const auto& [name, tensor] : tensors) index[name] = R"("gone.safetensors")";
  EXPECT_EQ(fingerprint(indexed()), whole) << "an earlier save's index must be passed over";

  for (auto& [name, file] : index) file = name == kGate ? R"("more.safetensors")" : R"("model.safetensors")";
  folder.write("more.safetensors", safetensors_bytes({{kGate, tensors.extract(kGate).mapped()}}));
  saved(tensors);
  EXPECT_EQ(fingerprint(indexed()), whole);
}

TEST_F(Checkpoint, IdentityChangesWithAnyOneElementOfAnyTensor) {
  std::mt19937 random(0);
  tensors["model.layers.0.self_attn.k_scale"] = {DType::kF32, {1}, {3}};  // Nothing loads it.
  for (const Tensors& base : {tensors, quantized(with_fused_experts(tensors), DType::kF32)}) {
    const std::string original = identity(saved(base));
    for (const auto& [name, tensor] : base) {
      if (name.starts_with("model.layers.1.")) continue;
      const size_t element = random() % tensor.values.size();
      EXPECT_NE(identity(saved(with_one_element_changed(base, name, element))), original)
          << name << " at " << element;
    }
  }
}

TEST_F(Checkpoint, IdentityCoversASeparateDraftingLayer) {
  const ModelFolder drafter;
  EngineOptions options = saved(tensors);
  options.num_speculative_tokens = 1;
  options.draft_model = drafter.path();
  const Tensors draft = draft_weights(tensors);
  drafter.write("model.safetensors", safetensors_bytes(draft));
  const std::string original = identity(options);
  drafter.write("model.safetensors",
                safetensors_bytes(with_one_element_changed(draft, "mtp.fc.weight", 40000)));
  EXPECT_NE(identity(options), original);
}

TEST_F(Checkpoint, IdentityIsTheSameInEveryFolderLayoutAndSharding) {
  for (const Tensors& base : {tensors, quantized(with_fused_experts(tensors), DType::kF32)}) {
    const ModelFolder copy;
    copy.write("model.safetensors", safetensors_bytes(base));
    const std::string original = identity(copy.options());
    std::filesystem::remove(folder.path() / "model.safetensors.index.json");
    tensors = base;
    index.clear();
    save_shards();
    for (const auto& [tensor, data] : {std::pair{1, 1}, {3, 1}, {1, 3}}) {
      EngineOptions options = indexed();
      options.tensor_parallel_size = tensor;
      options.data_parallel_size = data;
      EXPECT_EQ(identity(options), original) << tensor << " x " << data;
    }
    EXPECT_EQ(on_two_nodes({copy.options(), indexed()}, identity)[0], original);
  }
}

TEST_F(Checkpoint, NodesNameATensorThatDiffersInOneElement) {
  const ModelFolder other;
  const auto refusals_with = [&](const std::string& name, size_t element) {
    other.write("model.safetensors", safetensors_bytes(with_one_element_changed(tensors, name, element)));
    return on_two_nodes({saved(tensors), other.options()},
                        [](const EngineOptions& options) { return refusal(options); });
  };
  for (const std::string name : {kKeys, "model.embed_tokens.weight"}) {
    EXPECT_THAT(refusals_with(name, tensors.at(name).values.size() - 1),
                testing::Each(HasSubstr(name + " differs between node 0 and node 1")));
  }
  // Only node 0 loads this expert, so it takes the sample to find the difference.
  EXPECT_THAT(refusals_with("model.layers.1.mlp.experts.0.up_proj.weight", 1000),
              testing::Each(HasSubstr("weights whose sample has checksum")));
}

TEST_F(Checkpoint, ANodeHashesNoOtherNodesExperts) {
  for (const auto& [base, matrices_of_expert] : {std::pair{tensors, 3}, {with_fused_experts(tensors), 2}}) {
    saved(base);
    ModelPlan plan({.folder = folder.path(), .shard = {{1, 4}, 2}, .hashes_weights = true});
    load(plan);
    constexpr int kOtherTensors = 3 + 2 * 9;
    EXPECT_EQ(plan.files()->weights->digests->list().size(), kOtherTensors + 2 * matrices_of_expert);
  }
}

TEST_F(Checkpoint, NamesAFileThatChangesDuringTheLoad) {
  namespace fs = std::filesystem;
  const fs::path path = folder.path() / "model.safetensors";
  const std::string other = safetensors_bytes(with_one_element_changed(tensors, "lm_head.weight", 0));
  const std::map<std::string, std::function<void()>> changes{
      {"truncated", [&] { fs::resize_file(path, 8192); }},
      {"removed", [&] { fs::remove(path); }},
      {"copied over", [&] { folder.write("model.safetensors", other); }},
      {"replaced",
       [&] {
         folder.write("new", other);
         fs::rename(folder.path() / "new", path);
       }},
      {"written in place, with its time put back", [&] {
         const fs::file_time_type time = fs::last_write_time(path);
         std::ofstream(path, std::ios::in | std::ios::binary) << other;
         fs::last_write_time(path, time);
       }}};
  const auto saved_a_while_ago = [&] {
    EngineOptions options = saved(tensors);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));  // File times can be as coarse as 10 ms.
    return options;
  };
  for (const auto& [how, change] : changes) {
    std::function<void()> pending;
    const auto change_once = [&] {
      if (pending) std::exchange(pending, nullptr)();
    };
    saved_a_while_ago();
    ModelPlan plan({.folder = folder.path()});
    pending = change;
    const auto halfway = [&](int64_t done, int64_t total) {
      if (2 * done > total) change_once();
    };
    EXPECT_THAT(refusal([&] { load(plan, halfway); }), HasSubstr(path.string())) << how;

    // The first report comes after one rank has opened the checkpoint, and before the others have started.
    EngineOptions options = saved_a_while_ago();
    options.data_parallel_size = 2;
    pending = change;
    options.on_progress = [&](int64_t /*done*/, int64_t /*total*/) { change_once(); };
    EXPECT_THAT(refusal(options), HasSubstr(path.string())) << how << " between ranks";
  }
}

TEST_F(Checkpoint, AHardLinkDuringTheLoadIsNoChange) {
  saved(tensors);
  ModelPlan plan({.folder = folder.path()});
  std::this_thread::sleep_for(std::chrono::milliseconds(20));  // File times can be as coarse as 10 ms.
  std::filesystem::create_hard_link(folder.path() / "model.safetensors", folder.path() / "backup");
  EXPECT_NO_THROW(load(plan));
}

TEST_F(Checkpoint, NamesAConfigThatChangesDuringTheLoad) {
  saved(tensors);
  ModelPlan plan({.folder = folder.path()});
  folder.write("config.json", json_object(small_config({{"rope_theta", "7"}})));
  EXPECT_THAT(refusal([&] { load(plan); }), HasSubstr("config.json changed while it was being read"));
}

TEST_F(Checkpoint, ReportsTheKeysInWhichADraftingLayersConfigDiffers) {
  const ModelFolder drafter(small_config({{"rope_theta", "7"}, {"num_hidden_layers", "1"}}));
  drafter.write("model.safetensors", safetensors_bytes(draft_weights(tensors)));
  saved(tensors);
  const ModelPlan plan({.folder = folder.path(), .drafts = 1, .draft_folder = drafter.path()});
  EXPECT_THAT(
      plan.files()->unknown_key_warnings(),
      testing::ElementsAre(AllOf(HasSubstr("draft model's config.json"), testing::EndsWith(": rope_theta"))));
}

// A layer that is cut out of a checkpoint in another scheme may keep that checkpoint's config.
TEST_F(Checkpoint, ADraftingLayerLoadsWhateverItsConfigDeclares) {
  const ModelFolder drafter(small_config({{"quantization_config", R"({"quant_method": "awq"})"}}));
  drafter.write("model.safetensors", safetensors_bytes(draft_weights(tensors)));
  EngineOptions options = saved(tensors);
  options.num_speculative_tokens = 1;
  options.draft_model = drafter.path();
  testing::internal::CaptureStderr();
  const std::string outcome = refusal(options);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              AllOf(HasSubstr("ignoring the draft model's config"), HasSubstr("awq")));
  EXPECT_EQ(outcome, "accepted");
}

TEST_F(Checkpoint, TiedEmbeddingsServeAsTheHead) {
  tensors["lm_head.weight"] = tensors.at("model.embed_tokens.weight");
  const auto untied = fingerprint(saved(tensors));
  folder.write("config.json", json_object(small_config({{"tie_word_embeddings", "true"}})));
  EXPECT_EQ(fingerprint(saved(tensors)), untied);
  tensors.erase("lm_head.weight");
  EXPECT_EQ(fingerprint(saved(tensors)), untied);
}

TEST_F(Checkpoint, NamesAMissingTensorBeforeCopyingAny) {
  tensors.erase(kGate);
  EngineOptions options = saved(tensors);
  options.on_progress = [](int64_t /*done*/, int64_t /*total*/) { ADD_FAILURE() << "the copy began"; };
  EXPECT_EQ(refusal(options),
            text("model.safetensors: ", kGate, " is missing, but config.json implies one of shape [4, 144]"));
}

TEST_F(Checkpoint, NamesAMisshapenTensor) {
  tensors.at(kGate).shape = {144, 4};
  EXPECT_EQ(refusal(saved(tensors)),
            text("model.safetensors: ", kGate, " has shape [144, 4], but config.json implies [4, 144]"));
}

TEST_F(Checkpoint, NamesAnUnexpectedTensor) {
  tensors["model.layers.0.self_attn.k_proj.bias"] = {DType::kF32, {1}, {0}};
  EXPECT_THAT(refusal(saved(tensors)),
              HasSubstr("model.safetensors: model.layers.0.self_attn.k_proj.bias is unexpected"));
}

TEST_F(Checkpoint, NamesTheTensorAtWhichAFileIsCut) {
  const std::string bytes = safetensors_bytes(tensors);
  folder.write("model.safetensors", bytes.substr(0, bytes.size() - 1));
  EXPECT_THAT(refusal(folder.options()),
              AllOf(HasSubstr("model.safetensors: model.norm.weight ends at"), HasSubstr("truncated")));
  for (const size_t length : {3, 8, 100}) {
    folder.write("model.safetensors", bytes.substr(0, length));
    EXPECT_THAT(refusal(folder.options()), HasSubstr("model.safetensors is truncated"));
  }
}

TEST_F(Checkpoint, NamesAWronglyTypedTensor) {
  for (const char* name : {kKeys, "model.embed_tokens.weight"}) {
    Tensors mixed = tensors;
    quantize(mixed, name);
    EXPECT_THAT(refusal(saved(mixed)),
                HasSubstr(text("model.safetensors: ", name, " has type F8_E4M3, but")));
  }
  tensors = quantized(tensors, DType::kF32);
  tensors.erase(text(kKeys, "_scale_inv"));
  EXPECT_THAT(refusal(saved(tensors)), HasSubstr(text(kKeys, "_scale_inv is missing")));
}

TEST_F(Checkpoint, NamesTheRowOfANanInAPartThatStartsInsideABlock) {
  const std::string name = "model.layers.0.self_attn.q_proj.weight";
  tensors = quantized(tensors, DType::kF32);
  tensors.at(name).values.at(70 * 144 + 5) = std::numeric_limits<float>::quiet_NaN();
  saved(tensors);
  ModelPlan plan({.folder = folder.path(), .shard = {{3, 1}, 1}});  // Its head starts at row 64.
  EXPECT_THAT(refusal([&] { load(plan); }), HasSubstr(name + " has NaN at row 70, column 5"));
}

TEST_F(Checkpoint, NamesATensorThatIsInTwoShards) {
  save_shards();
  folder.write("part-2.safetensors", safetensors_bytes({{kGate, tensors.at(kGate)}}));
  EXPECT_THAT(refusal(folder.options()), HasSubstr(text("part-2.safetensors: ", kGate, " is also in part-")));
}

TEST_F(Checkpoint, RefusesAWrongIndex) {
  save_shards();
  index["zebra"] = R"("part-0.safetensors")";
  EXPECT_THAT(refusal(indexed()),
              HasSubstr(R"(zebra is "part-0.safetensors", but that file has no such tensor)"));
  index["zebra"] = R"("part-9.safetensors")";
  EXPECT_THAT(refusal(indexed()), HasSubstr(R"(zebra is "part-9.safetensors", but there is no such file)"));
  index["zebra"] = R"("../part-0.safetensors")";
  EXPECT_THAT(refusal(indexed()), HasSubstr("must name a file in the same folder"));
}

TEST_F(Checkpoint, RefusesABrokenHeader) {
  const auto entry = [](const char* name, const char* dtype, const char* shape, const char* range) {
    return text('"', name, R"(": {"dtype": ")", dtype, R"(", "shape": )", shape, R"(, "data_offsets": )",
                range, '}');
  };
  const std::string first = entry("a", "F32", "[1]", "[0, 4]");
  const std::vector<std::pair<std::string, std::string>> cases{
      {entry("a", "F8_E5M2", "[8]", "[0, 8]"), R"(a.dtype is "F8_E5M2")"},
      {entry("a", "F32", "[3]", "[0, 8]"), "a.data_offsets is [0,8], but F32 of shape [3] takes 12 bytes"},
      {entry("a", "F32", "[4294967296, 4294967296]", "[0, 8]"), "a.shape[1] is 4294967296"},
      {entry("a", "F32", "[2]", "[-4, 4]"), "a.data_offsets[0] is -4"},
      {first + ", " + entry("b", "F32", "[1]", "[2, 6]"), "b starts at byte 2"},
      {first + ", " + entry("a", "F32", "[1]", "[4, 8]"), "a appears twice"},
      {first, "4 stray bytes"},
  };
  for (const auto& [entries, message] : cases) {
    folder.write("model.safetensors", safetensors_bytes("{" + entries + "}", std::string(8, '\0')));
    EXPECT_THAT(refusal(folder.options()),
                AllOf(testing::StartsWith("model.safetensors"), HasSubstr(message)));
  }
}

TEST_F(Checkpoint, RefusesEveryDamagedHeaderByName) {
  const std::string bytes = safetensors_bytes({{kGate, tensors.at(kGate)}, {kKeys, tensors.at(kKeys)}});
  const size_t header_end = bytes.find("}}") + 2;
  std::mt19937 random(0);
  for (int trial = 0; trial < 300; ++trial) {
    std::string damaged = bytes;
    damaged[random() % header_end] = static_cast<char>(trial % 2 == 0 ? random() : '0' + random() % 10);
    folder.write("model.safetensors", damaged);
    ASSERT_THAT(refusal(folder.options()), testing::StartsWith("model.safetensors")) << "trial " << trial;
  }
}

TEST_F(Checkpoint, ExplainsAFolderWithoutUsableWeights) {
  EXPECT_THAT(refusal(folder.options()), HasSubstr("has no safetensors files"));
  folder.write("pytorch_model.bin", "PK");
  EXPECT_THAT(refusal(folder.options()), HasSubstr("has pytorch_model.bin but no safetensors files"));
  folder.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n");
  EXPECT_THAT(refusal(folder.options()), HasSubstr("model.safetensors is a Git LFS pointer"));
  folder.write("model.safetensors", "<!DOCTYPE html>");
  EXPECT_THAT(refusal(folder.options()), HasSubstr("model.safetensors is not a safetensors file"));
}

TEST_F(Checkpoint, ProgressRisesToTheTotalAndCanEndTheLoad) {
  EngineOptions options = saved(tensors);
  std::vector<int64_t> reports;
  options.on_progress = [&](int64_t done, int64_t /*total*/) { reports.push_back(done); };
  const int64_t total = Engine(options).info().weight_bytes;
  EXPECT_EQ(reports.front(), 0);
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.back(), total);

  options.on_progress = [](int64_t done, int64_t /*total*/) {
    require<InvalidInput>(done == 0, "interrupted");
  };
  EXPECT_EQ(refusal(options), "interrupted");
}

}  // namespace
}  // namespace shunter
