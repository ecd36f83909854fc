#include "model/model.h"

#include <tuple>
#include <utility>

namespace shunter {
namespace {

/// Runs nothing, so that a forward pass only shows how much scratch memory it takes.
class Rehearsal final : public Ops {
 public:
  void require_support(const ModelShape& /*shape*/) const override {}
  [[nodiscard]] bool prefers_fp8_input(const Matrix& /*weight*/, int64_t /*rows*/) const override {
    return false;
  }
  void locate_tokens(const LocateTokens& /*op*/) override {}
  void gather_rows(const GatherRows& /*op*/) override {}
  void add_rms_norm(const AddRmsNorm& /*op*/) override {}
  void quantize(const Quantize& /*op*/) override {}
  void project(const Project& /*op*/) override {}
  void route(const Route& /*op*/) override {}
  void rotary_table(const RotaryTable& /*op*/) override {}
  void rotate_and_cache(const RotateAndCache& /*op*/) override {}
  void attend(const Attend& /*op*/) override {}
  void sample(const Sample& /*op*/) override {}
  void fill_random(const FillRandom& /*op*/) override {}
  void read_through(const Tensor& /*memory*/) override {}
};

std::unique_ptr<WeightSource> open_weights(const ModelPlan::Options& options, const Json& json) {
  const Storage storage = read_storage(options.folder, json);  // Refuses other formats for real weights too.
  if (!options.random_weights) return stored_weights(options.folder, options.activations);
  return random_weights(storage, json["num_hidden_layers"].integer(1, kMostLayers), options.activations);
}

}  // namespace

ModelPlan::ModelPlan(const Options& options)
    : activations_(options.activations),
      json_(read_config(options.folder)),
      family_(find_family(json_)),
      source_(open_weights(options, json_)),
      outline_(build_outline()) {
  source_->require_all_used();
  Arena page;
  outline_.place_cache(page, {.dtype = activations_, .pages = 1});
  page_bytes_ = page.used();
}

Decoder ModelPlan::build_outline() {
  WeightPlan weights(*source_, Arena());
  Decoder outline = family_(json_, Module(weights));
  weight_bytes_ = weights.bytes();
  return outline;
}

ModelShape ModelPlan::shape() const {
  const DecoderConfig& config = outline_.config();
  return {.activations = activations_,
          .hidden = config.hidden,
          .heads = config.attention.heads,
          .kv_heads = config.attention.kv_heads,
          .head_dim = config.attention.head_dim,
          .experts = config.experts.count,
          .top_k = config.experts.top_k,
          .vocabulary = config.vocabulary};
}

int64_t ModelPlan::scratch_bytes(int tokens, int spans) const {
  Rehearsal ops;
  Arena scratch;
  const Batch batch{.spans = Arena().take_records<Span>(spans), .token_count = tokens};
  std::ignore =
      outline_.forward({.ops = ops, .scratch = scratch, .activations = activations_, .batch = batch}, {});
  return scratch.peak();
}

Model ModelPlan::load(Device& device, Stream& stream, Ops& ops, const Progress& progress) {
  Memory memory = device.allocate(weight_bytes_);
  WeightPlan weights(*source_, Arena(memory.get(), weight_bytes_));
  Decoder decoder = family_(json_, Module(weights));
  weights.load(stream, ops, progress);
  return {std::move(memory), std::move(decoder)};
}

}  // namespace shunter
