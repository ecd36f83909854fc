#pragma once

#include <cstdint>
#include <memory>

#include "device/device.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"
#include "ops/gqa.h"
#include "ops/mla.h"
#include "ops/model_shape.h"
#include "ops/routing.h"
#include "ops/sample.h"
#include "ops/sampling.h"

// What a back end implements. Each op has one struct of arguments, in a header for its kind. Model code
// reaches the GEMMs, the norms between blocks and the routing ops only through linear.h and moe.h.
//
// "ACT" is the activation type: BF16 on both back ends, or F32 on the CPU. Sums are in float32. Tensors are
// dense unless called strided. T is the step's tokens and S its sequences.
//
// No op hides a NaN or an overflow: it reaches that token's result, and never another sequence's.
namespace shunter {

struct GatherLists;
struct HyperConnect;
struct SelectKeys;
struct SparseAttention;

struct CompressAndCache;

struct AcceptDrafts;
struct GatedDeltaRule;
struct NgramDrafts;
struct ResumeSpans;
struct SaveStates;

/// Queues ops on one stream. No op allocates device memory or waits, so all of them can be captured.
class Ops {
 public:
  virtual ~Ops() = default;

  /// Throws InvalidInput, naming the size and the limit, if this back end cannot run such a model.
  virtual void require_support(const ModelShape& shape) const = 0;
  [[nodiscard]] virtual GemmChoice select_gemm(const GemmQuery& query) const = 0;
  [[nodiscard]] virtual bool expands_mla(const MlaQuery& query) const = 0;

  /// Call it once on each weight, when all its values are in place. A back end may reorder them, and then
  /// only the ops that multiply by a weight can read them.
  virtual void repack(const Matrix& /*weight*/) {}

  virtual void copy_words(const CopyWords& op) = 0;
  virtual void locate_tokens(const LocateTokens& op) = 0;
  virtual void gather_rows(const GatherRows& op) = 0;
  virtual void add_rms_norm(const AddRmsNorm& op) = 0;
  virtual void hyper_connect(const HyperConnect& op) = 0;
  virtual void gate_rows(const GateRows& op) = 0;
  virtual void quantize(const Quantize& op) = 0;
  virtual void gemm(const Gemm& op) = 0;
  virtual void fused_gemv(const FusedGemv& op) = 0;
  virtual void fused_moe(const FusedMoe& op) = 0;
  virtual void route(const Route& op) = 0;
  virtual void list_groups(const ListGroups& op) = 0;
  virtual void rotary_table(const RotaryTable& op) = 0;
  virtual void rope_and_cache(const RopeAndCache& op) = 0;
  virtual void gqa(const Gqa& op) = 0;
  virtual void mla_rope_and_cache(const MlaRopeAndCache& op) = 0;
  virtual void split_queries(const SplitQueries& op) = 0;
  virtual void mla(const Mla& op) = 0;
  virtual void gather_latents(const GatherLatents& op) = 0;
  virtual void expanded_mla(const ExpandedMla& op) = 0;
  virtual void select_keys(const SelectKeys& op) = 0;
  virtual void gather_lists(const GatherLists& op) = 0;
  virtual void sparse_attention(const SparseAttention& op) = 0;
  virtual void compress_and_cache(const CompressAndCache& op) = 0;
  virtual void gated_delta_rule(const GatedDeltaRule& op) = 0;
  virtual void fetch_masks(const FetchMasks& op) = 0;
  virtual void sample(const Sample& op) = 0;
  virtual void resume_spans(const ResumeSpans& op) = 0;
  virtual void accept_drafts(const AcceptDrafts& op) = 0;
  virtual void ngram_drafts(const NgramDrafts& op) = 0;
  virtual void save_states(const SaveStates& op) = 0;
  virtual void fill_random(const FillRandom& op) = 0;
  /// Reads every byte of a dense tensor once, as fast as the device can. Timing it gives the bandwidth floor.
  virtual void read_through(const Tensor& memory) = 0;
};

/// Which kernels a GPU runs.
enum class KernelSet : uint8_t {
  kNative,
  kPortable,   // Only those that every supported GPU has, which are slow for many rows.
  kBlackwell,  // On Hopper, with a slow stand-in for the one kernel that needs Blackwell's tensor cores.
};

/// Reads SHUNTER_KERNELS, which is native, portable or blackwell.
KernelSet chosen_kernels();

/// `stream` must come from `device`, and both must outlive the result.
std::unique_ptr<Ops> create_ops(Device& device, Stream& stream, KernelSet kernels = chosen_kernels());

}  // namespace shunter
