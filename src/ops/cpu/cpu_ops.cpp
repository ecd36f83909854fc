#include "ops/cpu/cpu_ops.h"

#include <atomic>
#include <cstring>

#include "base/check.h"
#include "device/cpu/cpu_stream.h"
#include "ops/cpu/compressor.h"
#include "ops/cpu/drafts.h"
#include "ops/cpu/indexer.h"
#include "ops/cpu/kernels.h"

namespace shunter::cpu {
namespace {

class CpuOps final : public Ops {
 public:
  explicit CpuOps(ThreadPool& pool) : workers_(pool) {}

  void require_support(const ModelShape& shape) const override {
    require<InvalidInput>(shape.activations == DType::kBF16 || shape.activations == DType::kF32,
                          "the CPU back end needs BF16 or F32 activations, but got ", shape.activations);
    require<InvalidInput>(shape.head_dim % 2 == 0, "head_dim must be even, but is ", shape.head_dim);
  }

  // Products are in float32 either way, so quantising the input would only lose accuracy.
  // Fusing saves nothing here, but lets tests without a GPU cover the callers' fused paths.
  [[nodiscard]] GemmChoice select_gemm(const GemmQuery& query) const override {
    return {.fused = query.may_fuse && query.rows <= kMaxGemvTokens};
  }

  // The two forms round differently, so a token's result would depend on how its prompt was chunked.
  [[nodiscard]] bool expands_mla(const MlaQuery& /*query*/) const override { return false; }

  void copy_words(const CopyWords& op) override { std::memcpy(op.to, op.from, op.bytes); }
  void locate_tokens(const LocateTokens& op) override { cpu::locate_tokens(op); }
  void gather_rows(const GatherRows& op) override { cpu::gather_rows(workers_, op); }
  void add_rms_norm(const AddRmsNorm& op) override { cpu::add_rms_norm(workers_, op); }
  void hyper_connect(const HyperConnect& op) override { cpu::hyper_connect(workers_, op); }
  void gate_rows(const GateRows& op) override { cpu::gate_rows(workers_, op); }
  void quantize(const Quantize& op) override { cpu::quantize(workers_, op); }
  void gemm(const Gemm& op) override { cpu::gemm(workers_, op); }
  void fused_gemv(const FusedGemv& op) override { cpu::fused_gemv(workers_, op); }
  void fused_moe(const FusedMoe& op) override { cpu::fused_moe(workers_, op); }
  void route(const Route& op) override { cpu::route(workers_, op); }
  void list_groups(const ListGroups& op) override { cpu::list_groups(op); }
  void rotary_table(const RotaryTable& op) override { cpu::rotary_table(workers_, op); }
  void rope_and_cache(const RopeAndCache& op) override { cpu::rope_and_cache(workers_, op); }
  void gqa(const Gqa& op) override { cpu::gqa(workers_, op); }
  void mla_rope_and_cache(const MlaRopeAndCache& op) override { cpu::mla_rope_and_cache(workers_, op); }
  void split_queries(const SplitQueries& op) override { cpu::split_queries(workers_, op); }
  void mla(const Mla& op) override { cpu::mla(workers_, op); }
  void compress_and_cache(const CompressAndCache& op) override { cpu::compress_and_cache(workers_, op); }
  void gather_latents(const GatherLatents& op) override { cpu::gather_latents(workers_, op); }
  void expanded_mla(const ExpandedMla& op) override { cpu::expanded_mla(workers_, op); }
  void sparse_attention(const SparseAttention& op) override { cpu::sparse_attention(workers_, op); }
  void select_keys(const SelectKeys& op) override { cpu::select_keys(workers_, op); }
  void gather_lists(const GatherLists& op) override { cpu::gather_lists(op); }
  void gated_delta_rule(const GatedDeltaRule& op) override { cpu::gated_delta_rule(workers_, op); }
  void fetch_masks(const FetchMasks& op) override {
    for (int64_t index = 0; index < op.spans.size(0); ++index) {
      SamplingRow& row = op.settings.data<SamplingRow>()[index];
      if (row.mask_ticket == 0) continue;
      const int slot = op.spans.data<Span>()[index].slot;
      MaskHeader& header = op.headers.data<MaskHeader>()[slot];
      row.mask_count = 0;
      if (std::atomic_ref(header.ticket).load(std::memory_order_acquire) != row.mask_ticket) continue;
      row.mask_count = header.count;
      header.fetched = row.mask_ticket;
      const Tensor masks = op.host_masks[slot].first(header.count);
      std::memcpy(op.masks[slot].data(), masks.data(), masks.bytes());
    }
  }
  void sample(const Sample& op) override { cpu::sample(workers_, op); }
  void ngram_drafts(const NgramDrafts& op) override { cpu::ngram_drafts(workers_, op); }
  void save_states(const SaveStates& op) override { cpu::save_states(workers_, op); }
  void fill_random(const FillRandom& op) override { cpu::fill_random(workers_, op); }
  void read_through(const Tensor& memory) override { cpu::read_through(workers_, memory); }

  void resume_spans(const ResumeSpans& op) override {
    for (int index = 0; index < op.batch.decode_count; ++index)
      resume(op.batch.spans.data<Span>()[index], op.speculation_states.data<SpeculationState>());
  }

  void accept_drafts(const AcceptDrafts& op) override {
    const Acceptance acceptance(op);
    for (int index = 0; index < acceptance.span_count(); ++index) acceptance.accept(index);
  }

 private:
  Workers workers_;
};

}  // namespace

std::unique_ptr<Ops> create_ops(Stream& stream) {
  return std::make_unique<CpuOps>(dynamic_cast<CpuStream&>(stream).pool());
}

}  // namespace shunter::cpu
