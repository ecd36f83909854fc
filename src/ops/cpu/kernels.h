#pragma once

#include "ops/cpu/workers.h"
#include "ops/ops.h"

namespace shunter::cpu {

void locate_tokens(const LocateTokens& op);
void gather_rows(Workers& workers, const GatherRows& op);
void add_rms_norm(Workers& workers, const AddRmsNorm& op);
void hyper_connect(Workers& workers, const HyperConnect& op);
/// total = the weighted sum of one token's rows, before `update.scale`. `row` is workspace.
void sum_update(const Update& update, int64_t token, float* total, float* row);
void gate_rows(Workers& workers, const GateRows& op);
void quantize(Workers& workers, const Quantize& op);
void gemm(Workers& workers, const Gemm& op);
void fused_gemv(Workers& workers, const FusedGemv& op);
void fused_moe(Workers& workers, const FusedMoe& op);
/// The epilogue of the two fused ops. `update.scale` is not used.
void store_update(Workers& workers, const Update& update, const GemvOutput& out);
void route(Workers& workers, const Route& op);
void list_groups(const ListGroups& op);
void rotary_table(Workers& workers, const RotaryTable& op);
void rope_and_cache(Workers& workers, const RopeAndCache& op);
void gqa(Workers& workers, const Gqa& op);
void mla_rope_and_cache(Workers& workers, const MlaRopeAndCache& op);
void split_queries(Workers& workers, const SplitQueries& op);
void mla(Workers& workers, const Mla& op);
void gather_latents(Workers& workers, const GatherLatents& op);
void expanded_mla(Workers& workers, const ExpandedMla& op);
void sparse_attention(Workers& workers, const SparseAttention& op);
void gated_delta_rule(Workers& workers, const GatedDeltaRule& op);
void sample(Workers& workers, const Sample& op);
void fill_random(Workers& workers, const FillRandom& op);
void read_through(Workers& workers, const Tensor& memory);

}  // namespace shunter::cpu
