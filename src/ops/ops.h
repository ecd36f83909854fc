#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "base/formats.h"
#include "base/numbers.h"
#include "base/tensor.h"
#include "device/device.h"
#include "ops/batch.h"
#include "ops/gdn.h"
#include "ops/mla.h"
#include "ops/sampling.h"
#include "ops/speculation.h"

// What a back end implements: one struct of arguments for each op. Model code reaches the GEMMs, the norms
// between blocks and the routing ops only through linear.h and moe.h.
//
// "ACT" is the activation type: BF16 on both back ends, or F32 on the CPU. Sums are in float32. Tensors are
// dense unless called strided. T is the step's tokens and S its sequences.
//
// No op hides a NaN or an overflow: it reaches that token's result, and never another sequence's.
namespace shunter {

/// Values, with F32 scales to multiply by if the values are FP8.
///   activations: values [rows, K],            scales [rows, ceil(K / 128)]
///   weights:     values [N, K] or [E, N, K],  scales [ceil(N / 128), ceil(K / 128)] or [E, ...]
/// An activation's scale is max(its run's largest magnitude, kSmallestPeak) / 448.
///
/// A weight may be microscaled instead. Its values are FP8, or FP4 pairs of [..., N, K / 2]. Its scales are
/// E8M0, or FP8 in NVFP4: [ceil(N / 128), scale_tiles_across * kScaleTileBytes] or [E, ...].
/// So may activations, whose scales are then the bytes of base/quantized_rows.h: [rows, 4 * row_scale_words].
struct Matrix {
  Tensor values;
  Tensor scales;
  Tensor row_scales;  // In NVFP4, F32 [N] or [E, N]. A weight can join stored tensors, each with its own.
  bool weight_only = false;  // The input of this weight must not be rounded to the weight's format.

  explicit operator bool() const { return static_cast<bool>(values); }
  /// K, counted in values and not in FP4 pairs.
  [[nodiscard]] int64_t columns() const {
    return values.size(-1) * (values.dtype() == DType::kFP4Pair ? 2 : 1);
  }
  [[nodiscard]] Format format() const {
    if (!scales) return Format::kPlain;
    if (scales.dtype() == DType::kF32) return Format::kBlockFp8;
    if (scales.dtype() == DType::kFP8) return Format::kNvFp4;
    return values.dtype() == DType::kFP8 ? Format::kMxFp8 : Format::kMxFp4;
  }
};

/// A step's copy to or from `Device::allocate_host` memory. On a shared GPU it is always a kernel: streams
/// share the copy engines, so `Stream::copy` could queue behind another rank's copy, and that behind a wait
/// for this rank.
struct CopyWords {
  void* to;
  const void* from;
  int64_t bytes;  // A multiple of 4.
};

/// Turns spans into one entry a token.
struct LocateTokens {
  Batch batch;
  Tensor history;      // I32 [slots, max_length + 1]: every token of each live sequence
  Tensor token_ids;    // out, I32 [T]; 0 for padding
  Tensor positions;    // out, I32 [T]; -1 for padding
  Tensor cache_rows;   // out, I32 [T]: page * kPageTokens + the offset within it; -1 for padding
  Tensor last_tokens;  // out, I32 [scored rows]: the activation row of each
  int ahead = 0;       // Takes the ids from this many positions further on.
};

/// out[i] = scale * table[indices[i]]
struct GatherRows {
  Tensor table;    // BF16 or ACT [any, width]
  Tensor indices;  // I32 [rows]
  float scale = 1;
  Tensor out;  // ACT [rows, width]
};

/// What a block adds to the residual stream: scale * (the sum over j of weights[t, j] * rows[t * count + j],
/// and then shared[t]).
struct Update {
  Tensor rows;     // ACT [T * count, hidden]. A row whose weight is 0 may hold anything.
  Tensor weights;  // F32 [T, count]; if absent, count is 1 and so is the weight
  float scale = 1;
  Tensor shared;  // ACT [T, hidden], optional; only with `weights`
};

/// residual += update; out = weight * residual / sqrt(mean(residual^2) + epsilon), from the stored residual
struct AddRmsNorm {
  Tensor residual;  // ACT [T, hidden]
  Update update;    // optional
  Tensor weight;    // F32 [hidden]
  float epsilon = 0;
  Tensor out;        // ACT [T, hidden]
  Matrix quantized;  // out, optional: the same result in FP8
  // An optional hint: the weights of the experts' first GEMM, which follows the routing and reads nearly all.
  std::array<Tensor, 2> next_weights;
};

/// rows *= sigmoid(gates); or with a weight, rows[t] *= sigmoid(the sum of gates[t] * weight)
struct GateRows {
  Tensor rows;       // ACT [T, width]
  Tensor gates;      // ACT [T, width], strided
  Tensor weight;     // F32 [width], optional
  Matrix quantized;  // out, optional: takes the result in FP8, and `rows` is left alone
};

struct Quantize {
  Tensor input;  // ACT [rows, K]
  Matrix out;    // FP8
};

/// A run of rows that all go through one expert.
struct ExpertGroup {
  int32_t expert;
  int32_t first_row;
  int32_t row_count;
};

/// Row r of a group reads input[input_rows[r]] and writes out[output_rows[r]]. Other rows are left alone.
struct Grouping {
  Tensor groups;              // [G] of ExpertGroup. Those that are not empty are in order of their rows.
  Tensor input_rows;          // I32 [rows]; if absent, r itself
  Tensor output_rows;         // I32 [rows]; if absent, r itself
  int64_t expected_rows = 0;  // Over all groups, for choosing a kernel. 0: all that fit.
  bool is_settled = false;    // An earlier `Gemm` has used its groups, so weights can load before the input.
};

/// Running totals that an op adds its groups to. Both are optional.
struct ExpertLoad {
  Tensor touched;  // I64 [1]: the groups that have rows
  Tensor rows;     // I64 [local experts]
};

/// out = input x weight^T, or with `up`, silu(input x weight^T) * (input x up^T). K is a multiple of 16.
struct Gemm {
  Matrix input;       // ACT [any, K]; or in the weight's format, if that is what `select_gemm` chose
  Matrix weight;      // BF16, quantised or (CPU only) F32; [N, K], or [E, N, K] with a grouping
  Matrix up;          // optional; the same format and shape as `weight`
  Grouping grouping;  // optional
  Matrix out;         // [rows, N]; ACT or F32; or FP8, if the input is and `up` is given
  // A hint that the op just before is a `Gemm` whose output this one does not touch, so both may run at once.
  bool is_independent = false;
};

inline constexpr int kMostExpertGroups = 32;
/// Added to the sum that renormalises weights, since all the sigmoids may be 0.
inline constexpr float kLeastRoutingTotal = 1e-20F;

/// DeepSeek's scores. Experts are chosen by sigmoid(logit) + bias, from the `kept_groups` of `groups` equal
/// runs whose best two sum highest. Their weights are the sigmoids alone.
struct SigmoidScores {
  Tensor bias;  // F32 [E]; if absent, the scores are a softmax
  int groups = 1;
  int kept_groups = 1;
};

/// A shared expert, which every token chooses after its top k. Its id is E, and its group's expert is L. Its
/// weight is 1, or the sigmoid of the input's product with `gate`, and is neither renormalised nor scaled.
struct SharedChoice {
  // ACT [T, hidden]: the router's input, which is read before the op just before `Route` has ended. If it is
  // absent, there is no such choice.
  Tensor input;
  Tensor gate;  // F32 [hidden], optional
};

/// `Route` counts this many (token, choice) pairs into each row of its workspace.
inline constexpr int kPairsPerCount = 4096;

/// Picks each token's top-k experts, best first and the lowest id among equals. Given
/// `groups`, it also orders the (token, choice) pairs of the L local experts by expert. Groups number those
/// from 0, and the order of a group's rows is not defined. Choices of other experts then get a weight of 0.
struct Route {
  Tensor logits;            // F32 [T, E]
  Tensor positions;         // I32 [T]; padding gets experts of -1, weights of 0 and no rows
  bool renormalize = true;  // Makes the weights of a token's top k sum to 1.
  Tensor experts;           // out, I32 [T, k]
  Tensor weights;           // out, F32 [T, k]
  Tensor groups;            // out, [min(L, T * k)] of ExpertGroup, by rising expert; unused ones are all zero
  Tensor row_tokens;        // out, I32 [T * k]: the token of each grouped row
  Tensor row_pairs;         // out, I32 [T * k]: token * k + choice, for each grouped row
  int first_expert = 0;
  int local_experts = 0;  // L. 0: all.
  ExpertLoad load;
  SigmoidScores sigmoid;
  float scale = 1;      // Multiplies the weights, last of all.
  SharedChoice shared;  // Only with `groups`. It adds 1 to k and to L in the shapes, but nothing to `load`.
  Tensor counts;        // Workspace for `groups`, I32 [ceil(T * k / kPairsPerCount), L]

  [[nodiscard]] int shared_count() const { return shared.input ? 1 : 0; }
  [[nodiscard]] int top_k() const { return static_cast<int>(experts.size(1)) - shared_count(); }
  [[nodiscard]] int local_count() const {
    return local_experts > 0 ? local_experts : static_cast<int>(logits.size(1));
  }
};

/// The input of a fused op. With a `norm`, the kernel's prologue normalises it as `AddRmsNorm` does.
struct GemvInput {
  Tensor rows;  // ACT [T, K]
  Tensor norm;  // F32 [K], optional
  float epsilon = 0;
};

/// rows = scale * result, or rows += scale * result
struct GemvOutput {
  Tensor rows;  // [T, N]; ACT or F32. If it `adds`, ACT, and N is even.
  bool adds = false;
  float scale = 1;
};

/// A dense `Gemm` of a few tokens, with the norm before it and the residual sum after it.
struct FusedGemv {
  GemvInput input;
  Matrix weight;
  GemvOutput out;
  Matrix side;      // Optional: a second weight for the same input, small and not quantised.
  Tensor side_out;  // F32 [T, its N]
};

/// down(silu(gate(x)) * up(x))
struct GatedWeights {
  Matrix gate;
  Matrix up;
  Matrix down;
};

/// All of a MoE block after its router's logits, for a few tokens. The result is the weighted sum over each
/// token's local experts, plus its shared expert. What padding gets is not defined.
struct FusedMoe {
  GemvInput input;
  Route route;           // Without its grouping. Its `experts` and `weights` are only workspace.
  GatedWeights experts;  // [L, ...]
  GatedWeights shared;   // Optional. In the shapes and formats of one of the experts.
  Tensor shared_gate;    // F32 [hidden], optional; as `GateRows::weight`
  Tensor inner;          // Workspace, ACT [T * (k, and 1 for a shared expert), an expert's width]
  GemvOutput out;        // It may be the input.
};

inline constexpr int kMaxGemvTokens = 4;

/// What `Linear` and `Moe` tell the back end's selector before they prepare an input.
struct GemmQuery {
  const Matrix& weight;
  int64_t rows;                // Over all of the weight's experts.
  bool may_fuse = false;       // The caller could run it as a `FusedGemv` or a `FusedMoe`.
  bool logits = false;         // The result is F32, so the caller will not quantise the input.
  int64_t inputs_per_row = 1;  // For a `FusedMoe`'s down weight: the experts that a token goes through.
};

struct GemmChoice {
  bool fused = false;
  Format input = Format::kPlain;  // Plain or the weight's. A `Gemm` makes a microscaled input itself.
};

/// groups[l] = {l, starts[l], counts[l]}, for rows that are in order of expert already.
struct ListGroups {
  Tensor counts;  // I32 [L]
  Tensor starts;  // I32 [L]
  Tensor groups;  // out, [L] of ExpertGroup
  ExpertLoad load;
};

/// out[t] = scale * (the cosines, then the sines, of positions[t] * frequencies)
struct RotaryTable {
  Tensor positions;    // I32 [T]
  Tensor frequencies;  // F32 [R / 2]
  float scale = 1;
  Tensor out;  // F32 [T, R]
};

/// Applies the per-head RMS norms, rotates a head's first R channels (i with i + R / 2), leaves the queries
/// in place and writes keys and values to the cache. Padding writes nothing to the cache. Attention
/// reads FP8's NaN as a number, so a key or value that is not finite may also make its token's query NaN.
struct RopeAndCache {
  Tensor queries;     // ACT [T, heads * head_dim], strided
  Tensor keys;        // ACT [T, kv_heads * head_dim], strided
  Tensor values;      // ACT [T, kv_heads * head_dim], strided
  Tensor query_norm;  // F32 [head_dim], optional
  Tensor key_norm;    // F32 [head_dim], optional
  float epsilon = 0;
  Tensor rotary;      // from RotaryTable, R wide
  Tensor cache_rows;  // from LocateTokens
  KvCache cache;
};

/// Causal grouped-query attention over the cache, which already holds this step's tokens. Padding gives 0.
/// The cache may hold anything, NaN included, past a sequence's length. A decoding span's earlier tokens were
/// there before the last `LocateTokens`.
struct Gqa {
  Batch batch;
  Tensor queries;  // ACT [T, heads * head_dim], strided
  KvCache cache;
  float scale = 1;
  Tensor out;        // ACT [T, heads * head_dim]
  Matrix quantized;  // out, optional: the result in FP8. `out` is then only workspace.
};

/// For each wanted row: bias, then penalties, the mask, bans, temperature, min-p, top-k, top-p, and the draw,
/// whose noise is keyed by the new token's position. Each filter keeps all that tie with the last token it
/// keeps, and top-p is a share of what min-p and top-k left. The token is always a valid id. Its `logprob` is
/// NaN if any of the row's logits is not finite, and -infinity if the mask and the bans leave no token.
struct Sample {
  Tensor logits;    // F32 [scored rows, vocabulary]; not changed
  Tensor spans;     // [S] of Span
  Tensor settings;  // [S] of SamplingRow
  Tensor biases;    // I32 [slots, most, 2]: LogitBias records, then those of token_bans.h
  Tensor history;   // as in LocateTokens
  Tensor out;       // [scored rows] of Sampled; rows that are not wanted are left alone
  ScoredRows scored;
  int ahead = 0;       // A span's last row draws for position `Span::length` + this.
  bool stores = true;  // Puts the token in the history, where the next step finds it.
  // I32 [slots, most, words]: the tokens that each of a span's rows may draw. Absent: any.
  Tensor masks;
  bool given = false;  // Every row, wanted or not, scores the history's token. `token` gets its rank.
  // ACT [T, any], optional: the normed rows that the logits came from. Most of a prompt's tokens have no
  // logits, so a span's `logprob` is also NaN if any of its rows here is. If all is well, one that is not
  // wanted gets a `logprob` of 0.
  Tensor hidden;
};

/// Copies the masks that have reached the host's tables by now, for each span with a `mask_ticket`. It never
/// waits: a span whose masks are late gets a `mask_count` of 0, and the host must drop what it samples.
struct FetchMasks {
  Tensor spans;       // [S] of Span
  Tensor settings;    // [S] of SamplingRow
  Tensor headers;     // [slots] of MaskHeader, in `Device::allocate_host` memory
  Tensor host_masks;  // like `masks`, in that memory too
  Tensor masks;       // out, as in Sample
};

/// out[i] = mean + deviation * random_element(seed, first + step * i + gap * (i / the last axis's size))
/// With `first`, `gap` and `step`, a part of a matrix or of its transpose gets the values that it would have
/// in the whole.
/// FP4 pairs get the low byte of each element's `random_bits`. E8M0 takes the value as its code.
struct FillRandom {
  Tensor out;  // F32, BF16, FP8, FP4 pairs or E8M0
  uint64_t seed = 0;
  float mean = 0;
  float deviation = 1;
  int64_t first = 0;
  int64_t gap = 0;
  int64_t step = 1;
};

/// The sizes that decide whether a back end can run a model.
struct ModelShape {
  DType activations = DType::kBF16;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t vocabulary = 0;
  int64_t latent = 0;  // MLA's latent rank. Its `head_dim` is then its rope channels.
  int64_t query_rank = 0;
  int64_t rotated = 0;      // The channels of a head that RoPE turns.
  int64_t gdn_key_dim = 0;  // Gated DeltaNet's head sizes, if the model has such layers.
  int64_t gdn_value_dim = 0;
};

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
  virtual void gated_delta_rule(const GatedDeltaRule& op) = 0;
  virtual void fetch_masks(const FetchMasks& op) = 0;
  virtual void sample(const Sample& op) = 0;
  virtual void resume_spans(const ResumeSpans& op) = 0;
  virtual void accept_drafts(const AcceptDrafts& op) = 0;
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
