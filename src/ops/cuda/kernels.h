#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "ops/ops.h"

// The launchers behind the CUDA ops, and the limits of their kernels.
namespace shunter::cuda {

inline constexpr int kMaxHidden = 16384;
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxHeadDim = 256;
inline constexpr int kMaxHeadsPerKvHead = 16;
inline constexpr int kMaxVocabulary = 400'000;
inline constexpr int kLatentWidth = 512;
inline constexpr int kLatentRotaryWidth = 64;
inline constexpr int kMaxQueryRank = 4096;
inline constexpr int kDeltaHeadDim = 128;

/// Where a kernel goes.
struct Queue {
  cudaStream_t stream;
  int sm_count;
  volatile int* abort_flag;
};

/// One kernel of a file of kernels.
struct ModuleMarker {
  const void* kernel;
  std::vector<int> architectures;  ///< That the file has code for.
};

std::vector<ModuleMarker>& module_markers();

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
void rotate_and_cache(const Queue& queue, const RotateAndCache& op);
void fill_random(const Queue& queue, const FillRandom& op);
void read_through(const Queue& queue, const Tensor& memory);

/// For few BF16 weight rows, with F32 results and no side.
void project_narrow(const Queue& queue, const ProjectFew& op);
// On Hopper.
void project_few(const Queue& queue, const ProjectFew& op);
void mix_experts(const Queue& queue, const MixExperts& op);

/// `is_shared` if the rank has only a part of its GPU.
int64_t sample_scratch_bytes(int sm_count, bool is_shared);
void sample(const Queue& queue, const Sample& op, void* scratch, bool is_shared);

int64_t attend_decode_scratch_bytes(int sm_count);
/// The first `decode_count` spans.
void attend_decode(const Queue& queue, const Attend& op, void* scratch);
/// The other spans, on Hopper.
void attend_prefill(const Queue& queue, const Attend& op);
void attend_prefill_portably(const Queue& queue, const Attend& op);

void cache_latents(const Queue& queue, const CacheLatents& op);
void split_queries(const Queue& queue, const SplitQueries& op);
int64_t attend_latent_scratch_bytes(int sm_count);
/// On Hopper.
void attend_latent(const Queue& queue, const AttendLatent& op, void* scratch);
void attend_latent_portably(const Queue& queue, const AttendLatent& op, void* scratch);
/// After a kernel with one block an SM has attended to the decoding spans.
void join_latents(const Queue& queue, const AttendLatent& op, const void* scratch);

/// The first `decode_count` spans.
void delta_decode(const Queue& queue, const DeltaRule& op);
/// The other spans.
void delta_prefill(const Queue& queue, const DeltaRule& op);

}  // namespace shunter::cuda
