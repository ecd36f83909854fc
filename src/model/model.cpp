#include "model/model.h"

#include <tuple>
#include <utility>

namespace shunter {
namespace {

/// Runs nothing, so that a forward pass only shows how much scratch memory it takes.
class Rehearsal final : public Ops, public Peers {
 public:
  void require_support(const ModelShape& /*shape*/) const override {}
  [[nodiscard]] bool prefers_fp8_input(const Matrix& /*weight*/, int64_t /*rows*/) const override {
    return false;
  }
  void copy_words(const CopyWords& /*op*/) override {}
  void locate_tokens(const LocateTokens& /*op*/) override {}
  void gather_rows(const GatherRows& /*op*/) override {}
  void add_rms_norm(const AddRmsNorm& /*op*/) override {}
  void quantize(const Quantize& /*op*/) override {}
  void project(const Project& /*op*/) override {}
  void route(const Route& /*op*/) override {}
  void list_groups(const ListGroups& /*op*/) override {}
  void rotary_table(const RotaryTable& /*op*/) override {}
  void rotate_and_cache(const RotateAndCache& /*op*/) override {}
  void attend(const Attend& /*op*/) override {}
  void cache_latents(const CacheLatents& /*op*/) override {}
  void split_queries(const SplitQueries& /*op*/) override {}
  void attend_latent(const AttendLatent& /*op*/) override {}
  void delta_rule(const DeltaRule& /*op*/) override {}
  void sample(const Sample& /*op*/) override {}
  void fill_random(const FillRandom& /*op*/) override {}
  void read_through(const Tensor& /*memory*/) override {}

  [[nodiscard]] Tensor place_for_partial(const Tensor& spare) const override { return spare; }
  void sum_add_norm(const AddRmsNorm& /*op*/) override {}
  void dispatch_send(const Traffic& /*traffic*/, const Matrix& /*tokens*/, const Route& /*routes*/) override {
  }
  Tensor dispatch_receive(const ExpertInput& input) override { return input.rows.values; }
  void combine_send() override {}
  void combine_receive(const Tensor& /*shared*/, const Tensor& /*out*/) override {}
};

std::unique_ptr<WeightSource> open_weights(const ModelPlan::Options& options, const Json& json) {
  const Storage storage = read_storage(options.folder, json);  // Refuses other formats for real weights too.
  if (!options.random_weights) return stored_weights(options.folder, options.activations);
  return random_weights(storage, json["num_hidden_layers"].integer(1, kMostLayers), options.activations);
}

}  // namespace

ModelPlan::ModelPlan(const Options& options)
    : activations_(options.activations),
      shard_(options.shard),
      json_(read_config(options.folder)),
      family_(find_family(json_)),
      source_(open_weights(options, json_)),
      outline_(build_outline({})) {
  source_->require_all_used();
  require_fit(shard_.layout, outline_.config());
  if (shard_.layout.ranks() > 1) outline_ = build_outline(shard_);
  Arena page;
  outline_.place_cache(page, {.dtype = activations_, .pages = 1});
  page_bytes_ = page.used();
}

Decoder ModelPlan::build_outline(const Shard& shard) {
  WeightPlan weights(*source_, Arena());
  Decoder outline = family_(json_, Module(weights, shard));
  weight_bytes_ = weights.bytes();
  return outline;
}

ModelShape ModelPlan::shape() const {
  const DecoderConfig& config = outline_.config();
  return {.activations = activations_,
          .hidden = config.hidden,
          .heads = shard_.heads(config.attention.heads).count,
          .kv_heads = shard_.heads(config.attention.kv_heads).count,
          .head_dim = config.attention.head_dim,
          .experts = config.experts.count,
          .top_k = config.experts.top_k,
          .vocabulary = config.vocabulary,
          .latent = config.latent.rank,
          .query_rank = config.latent.query_rank};
}

int64_t ModelPlan::scratch_bytes(int tokens, int spans) const {
  Rehearsal rehearsal;
  Arena scratch;
  const Batch batch{.spans = Arena().take_records<Span>(spans), .token_count = tokens};
  std::ignore = outline_.forward({.ops = rehearsal,
                                  .scratch = scratch,
                                  .activations = activations_,
                                  .batch = batch,
                                  .traffic = {.tokens = int64_t{shard_.layout.data} * tokens},
                                  .peers = &rehearsal},
                                 {});
  return scratch.peak();
}

Model ModelPlan::load(Device& device, Stream& stream, Ops& ops, const Progress& progress) {
  Memory memory = device.allocate(weight_bytes_);
  WeightPlan weights(*source_, Arena(memory.get(), weight_bytes_));
  Decoder decoder = family_(json_, Module(weights, shard_));
  weights.load(stream, ops, progress);
  return {std::move(memory), std::move(decoder)};
}

}  // namespace shunter
