#pragma once

#include "model/layers/peers.h"

namespace shunter {

/// Runs nothing, so that a step only shows how much scratch memory it takes.
class Rehearsal final : public Ops, public Peers {
 public:
  void require_support(const ModelShape& /*shape*/) const override {}
  /// Fused ops take less.
  [[nodiscard]] bool fuses(const Matrix& /*weight*/, int64_t /*tokens*/,
                           int64_t /*rows_each*/) const override {
    return false;
  }
  void copy_words(const CopyWords& /*op*/) override {}
  void locate_tokens(const LocateTokens& /*op*/) override {}
  void gather_rows(const GatherRows& /*op*/) override {}
  void add_rms_norm(const AddRmsNorm& /*op*/) override {}
  void gate_rows(const GateRows& /*op*/) override {}
  void quantize(const Quantize& /*op*/) override {}
  void project(const Project& /*op*/) override {}
  void project_few(const ProjectFew& /*op*/) override {}
  void mix_experts(const MixExperts& /*op*/) override {}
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
  void resume_spans(const ResumeSpans& /*op*/) override {}
  void accept_drafts(const AcceptDrafts& /*op*/) override {}
  void fill_random(const FillRandom& /*op*/) override {}
  void read_through(const Tensor& /*memory*/) override {}

  [[nodiscard]] Tensor place_for_partial(const Tensor& spare) const override { return spare; }
  void sum_add_norm(const AddRmsNorm& /*op*/) override {}
  void dispatch_send(const Traffic& /*traffic*/, const Parcel& /*parcel*/) override {}
  Tensor dispatch_receive(const Traffic& /*traffic*/, const ExpertInput& input) override {
    return input.rows.values;
  }
  void combine_send(const Traffic& /*traffic*/) override {}
  void combine_receive(const Traffic& /*traffic*/, const Tensor& /*shared*/, const Tensor& /*out*/) override {
  }
};

}  // namespace shunter
