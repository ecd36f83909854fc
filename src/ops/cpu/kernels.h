#pragma once

#include "ops/cpu/workers.h"
#include "ops/ops.h"

// The CPU's implementation of each op.
namespace shunter::cpu {

void locate_tokens(const LocateTokens& op);
void gather_rows(Workers& workers, const GatherRows& op);
void add_rms_norm(Workers& workers, const AddRmsNorm& op);
void gate_rows(Workers& workers, const GateRows& op);
void quantize(Workers& workers, const Quantize& op);
void project(Workers& workers, const Project& op);
void project_few(Workers& workers, const ProjectFew& op);
void mix_experts(Workers& workers, const MixExperts& op);
/// How those two end. `update.scale` is not used.
void store_update(Workers& workers, const Update& update, const FewResults& out);
void route(Workers& workers, const Route& op);
void list_groups(const ListGroups& op);
void rotary_table(Workers& workers, const RotaryTable& op);
void rotate_and_cache(Workers& workers, const RotateAndCache& op);
void attend(Workers& workers, const Attend& op);
void cache_latents(Workers& workers, const CacheLatents& op);
void split_queries(Workers& workers, const SplitQueries& op);
void attend_latent(Workers& workers, const AttendLatent& op);
void delta_rule(Workers& workers, const DeltaRule& op);
void sample(Workers& workers, const Sample& op);
void fill_random(Workers& workers, const FillRandom& op);
void read_through(Workers& workers, const Tensor& memory);

}  // namespace shunter::cpu
