#include "engine/worker/memory_plan.h"

#include <algorithm>
#include <iomanip>

#include "engine/worker/step_buffers.h"
#include "engine/worker/step_cost.h"

namespace shunter {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;
constexpr int64_t kGibibyte = int64_t{1} << 30;
constexpr int64_t kGpuHeadroom = kGibibyte;             // CUDA graphs and kernel code take some of this.
constexpr int64_t kLeastGpuHeadroom = 256 * kMebibyte;  // Ranks that share a GPU each have their own graphs.
constexpr int64_t kLargestCpuCache = 4 * kGibibyte;
constexpr int64_t kMostPages = int64_t{1} << 18;  // Only a toy model has room for more than 16M tokens.

std::string readable(int64_t bytes) {
  const bool large = bytes >= kGibibyte;
  const double amount = static_cast<double>(bytes) / static_cast<double>(large ? kGibibyte : kMebibyte);
  return text(std::fixed, std::setprecision(2), amount, large ? " GiB" : " MiB");
}

/// What the engine may use of a device's memory.
struct Allowance {
  int64_t bytes;
  std::string origin;
};

Allowance allowance_of(const CacheSettings& cache, bool on_gpu, const MemoryUse& memory) {
  const std::string free =
      text(readable(memory.free_bytes), " of ", readable(memory.total_bytes), " is free");
  const auto share =
      static_cast<int64_t>(cache.gpu_memory_utilization * static_cast<double>(memory.total_bytes));
  if (!on_gpu || cache.bytes || share >= memory.free_bytes) {
    return {memory.free_bytes, free};
  }
  return {share, text("gpu_memory_utilization ", cache.gpu_memory_utilization, " allows ", readable(share),
                      " (", free, ")")};
}

/// `spare_bytes` is what the weights and the working memory leave.
int64_t choose_cache_bytes(const CacheSettings& cache, bool on_gpu, int64_t spare_bytes) {
  if (cache.bytes) return *cache.bytes;
  // A CPU's memory is shared with everything else on the machine.
  return on_gpu ? spare_bytes : std::min(spare_bytes / 2, kLargestCpuCache);
}

/// A snapshot is as large as thousands of tokens' keys and values, so snapshots get at most a quarter of the
/// cache, and half that on a decoder, whose batch is limited by its pages. Within that, each slot gets four,
/// and paused conversations get more if the pages can still hold the longest sequence.
int64_t choose_snapshots(const EngineSettings& settings, const Capacity& capacity, const ModelPlan& model,
                         int64_t cache_bytes) {
  constexpr int64_t kMostForPaused = 2048;
  constexpr int kLeastBesideHostTier = 32;
  const int64_t state_bytes = model.state_bytes();
  if (state_bytes == 0 || !settings.cache.prefix_caching) return 0;
  int64_t share = cache_bytes / (settings.kv_transfer.role == EngineRole::kDecode ? 8 : 4);
  const int64_t longest_bytes =
      ceil_div(capacity.sequence_length + capacity.slack(), kPageTokens) * model.page_bytes();
  if (settings.scheduler.max_model_len && !settings.cache.bytes)
    share = std::min(share, cache_bytes - longest_bytes);
  // Snapshots come on top of a size that the user gave, so they stay few there.
  const int64_t for_paused =
      settings.cache.bytes ? 0 : std::min((cache_bytes - longest_bytes) / state_bytes, kMostForPaused);
  // A snapshot reaches the host tier only through a row, so even a small cache needs some for a step's
  // prompts.
  const bool stages = settings.cache.bytes && settings.cache.offloading_bytes != 0;
  const int64_t least = stages ? std::min(2 * capacity.sequences, kLeastBesideHostTier) : 2;
  return std::clamp<int64_t>(share / state_bytes, least,
                             std::max(int64_t{4} * capacity.sequences, for_paused));
}

/// Between nodes, the all-to-all's prefill mode takes one round for each 512 tokens that a rank could send,
/// however few it has. With many rounds, short steps are wasteful and a graph has too many kernels.
bool has_fixed_exchange_cost(const EngineSettings& settings) {
  constexpr int kTwoRounds = 1024;
  return settings.nodes.count > 1 &&
         settings.scheduler.max_num_batched_tokens / settings.parallel.layout.tensor > kTwoRounds;
}

int graph_chunk_tokens(const EngineSettings& settings, const ModelPlan& model) {
  // A graph runs MLA in the absorbed form, which for a longer chunk is slower than the expanded one.
  constexpr int kLongestAbsorbedChunk = 192;
  if (settings.kv_transfer.role == EngineRole::kPrefill || has_fixed_exchange_cost(settings)) return 0;
  return model.shape().latent > 0 ? kLongestAbsorbedChunk : settings.scheduler.max_num_batched_tokens;
}

}  // namespace

Capacity plan_memory(const EngineSettings& settings, const ModelPlan& model, const DeviceBudget& budget) {
  const CacheSettings& cache = settings.cache;
  const SchedulerSettings& limits = settings.scheduler;
  const bool on_gpu = settings.device.is_gpu();
  const int64_t wanted_length = limits.max_model_len ? *limits.max_model_len : model.max_positions();
  require<InvalidInput>(wanted_length <= model.max_positions(), "max_model_len is ", wanted_length,
                        ", but config.json allows at most ", model.max_positions());
  Allowance allowance = allowance_of(cache, on_gpu, budget.memory);
  allowance.bytes /= budget.sharers;
  if (budget.sharers > 1) allowance.origin += text(", for ", budget.sharers, " ranks to share");
  const int64_t page_bytes = model.page_bytes();
  Capacity capacity{.sequences = limits.max_num_seqs,
                    .step_tokens = limits.max_num_batched_tokens,
                    .drafts = settings.speculation.drafts,
                    .prompt_logits = limits.max_prompt_logits,
                    .mask_words = static_cast<int>(ceil_div(model.shape().vocabulary, 32)),
                    .recurrent = model.state_bytes() > 0,
                    .graph_chunk_tokens = graph_chunk_tokens(settings, model),
                    .has_fixed_exchange_cost = has_fixed_exchange_cost(settings),
                    .has_ngram_drafts = settings.speculation.longest_ngram > 0,
                    .adapts_width = settings.speculation.adaptive,
                    .step_cost = estimate_step_cost(settings, model)};
  const auto length_within = [&](int64_t pages) {
    return static_cast<int>(std::clamp<int64_t>(pages * kPageTokens - capacity.slack(), 0, wanted_length));
  };

  // Working memory grows with the longest sequence, so it is measured for the longest that could ever fit.
  capacity.sequence_length = length_within(allowance.bytes / page_bytes);
  const ScratchBytes scratch = model.scratch_bytes(capacity.step_tokens, capacity.sequences);
  // Steps with and without drafts have graphs of their own.
  const int64_t headroom =
      std::max(kGpuHeadroom / budget.sharers, kLeastGpuHeadroom) * (capacity.adapts_width ? 3 : 2) / 2;
  const int64_t working_bytes = scratch.first + scratch.second +
                                transfer_bytes(capacity, model.load_shape(), 1) + budget.peer_bytes +
                                (on_gpu ? headroom : 0);
  const int64_t cache_bytes = choose_cache_bytes(
      cache, on_gpu,
      allowance.bytes - model.weight_bytes() - working_bytes - capacity.sequences * model.state_bytes());
  capacity.snapshots = static_cast<int>(choose_snapshots(settings, capacity, model, cache_bytes));
  const int64_t state_bytes = (capacity.sequences + capacity.snapshots) * model.state_bytes();
  const int64_t fixed_bytes = model.weight_bytes() + working_bytes + state_bytes;

  const int shortest = std::max(limits.max_model_len.value_or(0) + capacity.slack(), kPageTokens);
  const int64_t left_pages = (cache_bytes - capacity.snapshots * model.state_bytes()) / page_bytes;
  const int64_t pages =
      cache.bytes ? std::min(cache_bytes / page_bytes, kMostPages)
                  : std::max<int64_t>(std::min(left_pages, kMostPages), ceil_div(shortest, kPageTokens));
  require<InvalidInput>(pages * kPageTokens >= shortest, "kv_cache_memory_bytes is ", cache_bytes,
                        ", but a sequence of ", shortest, " tokens needs ",
                        ceil_div(shortest, kPageTokens) * page_bytes, ": raise it, or lower max_model_len");
  require<InvalidInput>(
      fixed_bytes + pages * page_bytes <= allowance.bytes, "the model does not fit in ",
      on_gpu ? "GPU" : "host", " memory: it needs ", readable(fixed_bytes + pages * page_bytes), " (",
      readable(model.weight_bytes()), " of weights, ",
      state_bytes > 0
          ? text(readable(state_bytes), " of recurrent state for max_num_seqs ", capacity.sequences, ", ")
          : "",
      readable(working_bytes), " of working memory and ", readable(pages * page_bytes), " of KV cache for ",
      pages * kPageTokens, " tokens), but ", allowance.origin);
  capacity.pages = static_cast<int>(pages);
  capacity.sequence_length = length_within(pages);
  return capacity;
}

std::string uneven_memory_warning(std::span<const RankMemory> ranks) {
  const auto least = std::ranges::min_element(ranks, {}, &RankMemory::pages);
  const auto most = std::ranges::max_element(ranks, {}, &RankMemory::pages);
  // Shards of unequal size can also leave unequal room, which is nothing that an operator could mend.
  if (least->pages > 0.95 * most->pages || least->memory.free_bytes >= most->memory.free_bytes) return {};
  return text("free memory is uneven: rank ", least - ranks.begin(), " has ",
              readable(least->memory.free_bytes), " and rank ", most - ranks.begin(), " has ",
              readable(most->memory.free_bytes), ", so every rank's KV cache holds ",
              int64_t{least->pages} * kPageTokens, " tokens instead of ", int64_t{most->pages} * kPageTokens,
              ". Look for another process on the device of rank ", least - ranks.begin());
}

}  // namespace shunter
