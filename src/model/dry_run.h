#pragma once

#include "ops/collectives.h"

namespace shunter {

/// Runs nothing, so that a dry run of a step only shows how much scratch memory it takes.
class DryRun final : public Ops, public Collectives {
 public:
  void require_support(const ModelShape& /*shape*/) const override {}
  /// Unfused ops with plain inputs take the most memory.
  [[nodiscard]] GemmChoice select_gemm(const GemmQuery& /*query*/) const override { return {}; }
  /// The expanded form takes only the memory that it finds free.
  [[nodiscard]] bool expands_mla(const MlaQuery& /*query*/) const override { return false; }
  void copy_words(const CopyWords& /*op*/) override {}
  void locate_tokens(const LocateTokens& /*op*/) override {}
  void gather_rows(const GatherRows& /*op*/) override {}
  void add_rms_norm(const AddRmsNorm& /*op*/) override {}
  void hyper_connect(const HyperConnect& /*op*/) override {}
  void gate_rows(const GateRows& /*op*/) override {}
  void quantize(const Quantize& /*op*/) override {}
  void gemm(const Gemm& /*op*/) override {}
  void fused_gemv(const FusedGemv& /*op*/) override {}
  void fused_moe(const FusedMoe& /*op*/) override {}
  void route(const Route& /*op*/) override {}
  void list_groups(const ListGroups& /*op*/) override {}
  void rotary_table(const RotaryTable& /*op*/) override {}
  void rope_and_cache(const RopeAndCache& /*op*/) override {}
  void gqa(const Gqa& /*op*/) override {}
  void mla_rope_and_cache(const MlaRopeAndCache& /*op*/) override {}
  void split_queries(const SplitQueries& /*op*/) override {}
  void mla(const Mla& /*op*/) override {}
  void gather_latents(const GatherLatents& /*op*/) override {}
  void expanded_mla(const ExpandedMla& /*op*/) override {}
  void sparse_attention(const SparseAttention& /*op*/) override {}
  void select_keys(const SelectKeys& /*op*/) override {}
  void gather_lists(const GatherLists& /*op*/) override {}
  void compress_and_cache(const CompressAndCache& /*op*/) override {}
  void gated_delta_rule(const GatedDeltaRule& /*op*/) override {}
  void fetch_masks(const FetchMasks& /*op*/) override {}
  void sample(const Sample& /*op*/) override {}
  void resume_spans(const ResumeSpans& /*op*/) override {}
  void accept_drafts(const AcceptDrafts& /*op*/) override {}
  void ngram_drafts(const NgramDrafts& /*op*/) override {}
  void save_states(const SaveStates& /*op*/) override {}
  void fill_random(const FillRandom& /*op*/) override {}
  void read_through(const Tensor& /*memory*/) override {}

  [[nodiscard]] Tensor all_reduce_buffer(const Tensor& spare) const override { return spare; }
  void all_reduce_add_norm(const AddRmsNorm& /*op*/) override {}
  void all_reduce(const Update& /*update*/, const Tensor& /*out*/) override {}
  void dispatch_send(const DpMetadata& /*dp*/, const DispatchBuffer& /*buffer*/) override {}
  Tensor dispatch_receive(const DpMetadata& /*dp*/, const ExpertInput& input) override {
    return input.rows.values;
  }
  void combine_send(const DpMetadata& /*dp*/) override {}
  void combine_receive(const DpMetadata& /*dp*/, const Tensor& /*shared*/, const Tensor& /*out*/) override {}
};

}  // namespace shunter
