#include "model/model.h"

#include <utility>

#include "base/format_names.h"
#include "model/dry_run.h"
#include "model/next_tokens.h"

namespace shunter {
namespace {

/// Converting to MXFP8 rounds activations to 8 bits, as block FP8 does. Only a checkpoint can ask for FP4.
std::set<Format> quantized_inputs(const ModelPlan::Options& options, const Storage& storage) {
  const bool converts_to_mxfp8 = options.quantization == Format::kMxFp8 && storage.format != Format::kMxFp8;
  return converts_to_mxfp8 ? std::set{Format::kBlockFp8, Format::kMxFp8} : storage.quantized_inputs;
}

/// Whether the checkpoint needs no conversion. FP8 may stand beside the format that is asked for.
bool is_already_in(Format wanted, const Storage& storage) {
  if (wanted == Format::kPlain) return true;
  return storage.formats.contains(wanted) &&
         (!is_microscaled(wanted) || std::ranges::count_if(storage.formats, is_microscaled) == 1);
}

/// `declared` is the Storage of the weights that are read, which are the model's or an MTP layer's.
ReadOptions read_options(const ModelPlan::Options& options, const Storage& storage, const Storage& declared) {
  const Format wanted = options.quantization;
  const bool is_met = is_already_in(wanted, storage);
  require<InvalidInput>(is_met || !is_microscaled(storage.format), "quantization is ", wanted,
                        ", but the checkpoint is already in ", storage.format,
                        storage.formats.size() > 1 ? " and other formats" : "",
                        ": leave it unset, or start from BF16 or block FP8");
  return {.activations = options.activations,
          .declared = storage.format,
          .quantization = is_met ? Format::kPlain : wanted,
          .quantized_inputs = quantized_inputs(options, declared)};
}

std::shared_ptr<const ModelFiles> open_files(const ModelPlan::Options& options) {
  auto files = std::make_shared<ModelFiles>(options.folder, options.hf_overrides);
  if (options.random_weights) return files;
  files->weights =
      std::make_unique<WeightFiles>(options.folder, options.hashes_weights, options.storage_timeout);
  if (options.drafts > 0 && !options.draft_folder.empty())
    files->open_draft(options.draft_folder, options.hashes_weights, options.storage_timeout);
  return files;
}

std::unique_ptr<WeightSource> open_weights(const ModelPlan::Options& options, const ModelFiles& files) {
  if (files.weights) {
    return stored_weights(files.weights->tensors, files.weights->digests.get(),
                          read_options(options, files.storage, files.storage));
  }
  Storage storage = files.storage;
  storage.quantized_inputs = quantized_inputs(options, storage);
  if (!is_already_in(options.quantization, storage)) {
    storage.modules.clear();
    storage.other_projections = {options.quantization};
  }
  const int64_t layers = text_config(files.config)["num_hidden_layers"].integer(1, kMostLayers);
  return random_weights(storage, layers, options.activations);
}

std::unique_ptr<WeightSource> open_draft_weights(const ModelPlan::Options& options, const ModelFiles& files) {
  if (options.drafts > 0 && !options.has_ngram_drafts && options.random_weights)
    return open_weights(options, files);
  if (!files.draft_weights) return nullptr;
  return stored_weights(files.draft_weights->tensors, files.draft_weights->digests.get(),
                        read_options(options, files.storage, files.draft_storage));
}

}  // namespace

ModelPlan::ModelPlan(const Options& options, std::shared_ptr<const ModelFiles> files)
    : activations_(options.activations),
      fp8_cache_(options.fp8_cache),
      decode_width_(options.drafts + 1),
      has_mtp_(options.drafts > 0 && !options.has_ngram_drafts),
      shard_(options.shard),
      files_(files ? std::move(files) : open_files(options)),
      source_(open_weights(options, *files_)),
      draft_source_(open_draft_weights(options, *files_)),
      outline_(build_outline(options.is_checked ? shard_ : Shard{})) {
  source_->require_all_used();
  if (draft_source_) draft_source_->require_all_used();
  require_fit(shard_.layout, outline_.config());
  if (shard_.layout.ranks() > 1 && !options.is_checked) outline_ = build_outline(shard_);
  const auto measure = [&](int64_t pages, int64_t states) {
    Arena cache;
    outline_.place_cache(cache, cache_size(pages, states));
    return cache.used();
  };
  // Pages are counted even if every layer is recurrent.
  page_bytes_ = std::max(measure(1, 0), Arena::kAlignment);
  state_bytes_ = measure(0, 1);
}

Decoder ModelPlan::build(WeightPlan& weights, const Shard& shard) const {
  const Module root(weights, *source_, shard);
  Tree tree{.root = root, .model = root["model"], .wants_drafts = has_mtp_};
  if (draft_source_) tree.draft = DraftModules::of_mtp({weights, *draft_source_, shard});
  return find_family(files_->config).build(files_->config, tree);
}

Decoder ModelPlan::build_outline(const Shard& shard) {
  WeightPlan weights{Arena()};
  Decoder outline = build(weights, shard);
  weight_bytes_ = weights.bytes();
  weights_ = weights.list();
  return outline;
}

std::optional<Matrix> ModelPlan::first_weight_only() const {
  const auto found = std::ranges::find_if(
      weights_, [](const auto& one) { return one.place.weight_only && one.place.format() != Format::kInt4; });
  return found == weights_.end() ? std::nullopt : std::optional(found->place);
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
          .latent = config.mla.rank,
          .query_rank = std::max(config.mla.query_rank, config.compressed.query_rank),
          .rotated = 2 * std::ssize(config.rope.frequencies),
          .indexer_heads = config.indexer.heads,
          .indexer_dim = config.indexer.head_dim,
          .indexer_top_k = config.indexer.top_k,
          .gdn_key_dim = config.gdn.key_dim,
          .gdn_value_dim = config.gdn.value_dim,
          .window = config.compressed.window,
          .streams = config.hyper.streams};
}

CacheSize ModelPlan::cache_size(int64_t pages, int64_t states) const {
  return {.activations = activations_,
          .keys_and_values = fp8_cache_ ? DType::kFP8 : activations_,
          .decode_width = decode_width_,
          .pages = pages,
          .states = states};
}

ScratchBytes ModelPlan::scratch_bytes(int tokens, int spans) const {
  const bool may_halve = shard_.layout.data > 1 && spans > 1;
  return {.first = dry_run_step(tokens, spans, false).first,
          .second = may_halve ? dry_run_step(spans * decode_width_, spans, true).second : 0};
}

ScratchBytes ModelPlan::dry_run_step(int tokens, int spans, bool halved) const {
  DryRun dry_run;
  Arena first;
  Arena second;
  const int64_t dp_size = shard_.layout.data;
  const Batch batch{.spans = Arena().take_records<Span>(spans),
                    .decode_count = spans,
                    .token_count = tokens,
                    .decode_width = decode_width_};
  const Drafting drafting{.drafts = decode_width_ - 1, .longest_ngram = has_mtp_ ? 0 : 1};
  queue_next_tokens(
      outline_,
      {.ops = dry_run,
       .scratch = &first,
       .second_scratch = &second,
       .activations = activations_,
       .batch = batch,
       .dp_metadata = {.tokens = dp_size * tokens,
                       .spans = dp_size * spans,
                       .micro_batch_tokens = halved ? dp_size * ceil_div(spans, 2) * decode_width_ : 0},
       .collectives = &dry_run},
      {.drafting = drafting, .out = Arena().take_records<Sampled>(drafting.sampled_rows(batch))});
  return {first.peak(), second.peak()};
}

Model ModelPlan::load(WeightLoader& loader, Device& device, Stream& stream, Ops& ops,
                      const Progress& progress) {
  Memory memory = device.allocate(weight_bytes_);
  WeightPlan weights(Arena(memory.get(), weight_bytes_), /*may_peek=*/fp8_cache_);
  Decoder decoder = build(weights, shard_);
  for (WeightSource* source : {source_.get(), draft_source_.get()}) {
    if (source != nullptr) source->hash_unused(shard_.rank, shard_.layout.ranks());
  }
  const ReadPieces read = [&](std::span<const PieceRead> pieces, const std::function<void(double)>& report) {
    loader.load({device, stream, pieces}, files_, report);
  };
  try {
    weights.load(stream, ops, read, progress);
  } catch (const InvalidInput&) {
    files_->require_unchanged();  // If a file has changed, that is why its values were bad.
    throw;
  }
  files_->require_unchanged();
  return {std::move(memory), std::move(decoder)};
}

}  // namespace shunter
