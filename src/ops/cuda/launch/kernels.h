#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "base/check.h"
#include "base/numbers.h"
#include "base/tensor.h"
#include "ops/cuda_limits.h"

// A kernel's file includes only its own op's header, so that a change to one op compiles few kernels again.
namespace shunter {
struct AcceptDrafts;
struct AddRmsNorm;
struct CopyWords;
struct ExpandedMla;
struct FetchMasks;
struct FillRandom;
struct FusedMoe;
struct GateRows;
struct GatedDeltaRule;
struct GatherLatents;
struct GatherRows;
struct Gqa;
struct ListGroups;
struct LocateTokens;
struct Mla;
struct MlaRopeAndCache;
struct Quantize;
struct ResumeSpans;
struct RopeAndCache;
struct RotaryTable;
struct Route;
struct Sample;
struct SplitQueries;
}  // namespace shunter

// The launchers behind the CUDA ops.
namespace shunter::cuda {

/// The stream that a kernel is launched on, and what every kernel needs to know of it.
struct Queue {
  cudaStream_t stream;
  int sm_count;
  volatile int* abort_flag;
};

/// Any one kernel of a .cu file, by which the whole file can be loaded ahead of its first launch.
struct ModuleMarker {
  const void* kernel;
  std::vector<int> architectures;  // The file has code for these.
};

std::vector<ModuleMarker>& module_markers();

void fetch_masks(const Queue& queue, const FetchMasks& op);
void copy_words(const Queue& queue, const CopyWords& op);
void locate_tokens(const Queue& queue, const LocateTokens& op);
void gather_rows(const Queue& queue, const GatherRows& op);
void add_rms_norm(const Queue& queue, const AddRmsNorm& op);
void gate_rows(const Queue& queue, const GateRows& op);
void resume_spans(const Queue& queue, const ResumeSpans& op);
void accept_drafts(const Queue& queue, const AcceptDrafts& op);
void quantize(const Queue& queue, const Quantize& op);
void route(const Queue& queue, const Route& op);
void list_groups(const Queue& queue, const ListGroups& op);
void rotary_table(const Queue& queue, const RotaryTable& op);
void rope_and_cache(const Queue& queue, const RopeAndCache& op);
void fill_random(const Queue& queue, const FillRandom& op);
void read_through(const Queue& queue, const Tensor& memory);

/// Needs Hopper.
void fused_moe(const Queue& queue, const FusedMoe& op);

/// `is_shared` means that the rank has only a part of its GPU.
int64_t sample_scratch_bytes(int sm_count, bool is_shared);
void sample(const Queue& queue, const Sample& op, void* scratch, bool is_shared);

int64_t gqa_decode_scratch_bytes(int sm_count);
/// Covers the first `decode_count` spans.
void gqa_decode(const Queue& queue, const Gqa& op, void* scratch);
/// Covers the other spans, and needs Hopper. Returns whether it wrote to `quantized` instead of `out`.
bool gqa_prefill(const Queue& queue, const Gqa& op);
void gqa_prefill_portable(const Queue& queue, const Gqa& op);

void mla_rope_and_cache(const Queue& queue, const MlaRopeAndCache& op);
void split_queries(const Queue& queue, const SplitQueries& op);
int64_t mla_scratch_bytes(int sm_count);
/// Needs Hopper.
void mla(const Queue& queue, const Mla& op, void* scratch);
void mla_portable(const Queue& queue, const Mla& op, void* scratch);
void gather_latents(const Queue& queue, const GatherLatents& op);
/// Needs Hopper.
void expanded_mla(const Queue& queue, const ExpandedMla& op);

/// Covers the first `decode_count` spans.
void gdn_decode(const Queue& queue, const GatedDeltaRule& op);
/// Covers the other spans.
void gdn_prefill(const Queue& queue, const GatedDeltaRule& op, bool has_wgmma);

}  // namespace shunter::cuda
