// The host's part of sparse attention's schedule, and the kernel that combines its split-KV partials.

#include "ops/cuda/attention/sparse/sparse_heads.cuh"

namespace shunter::cuda {
namespace {

using namespace sparse;

constexpr int kMostBlocksPerSm = 2;
constexpr int kCombineWarps = 8;

/// `kWays` warps divide the partials of one run of channels of one head. Blocks: x over those runs, y over
/// the splits.
template <int kWays, int kAtOnce>
__global__ void __launch_bounds__(kCombineWarps* kWarp)
    sparse_combine_kernel(const __grid_constant__ Arguments a) {
  const int lane = threadIdx.x % kWarp;
  const int way = threadIdx.x / kWarp % kWays;
  const int run = (blockIdx.x * kCombineWarps + threadIdx.x / kWarp) / kWays;
  const int head = run / kRuns;
  const float sink = sink_of(a, head);
  prefetch_arguments(a);
  pdl_wait();
  const Split split = a.schedule.splits[blockIdx.y];
  if (split.count <= 1 || head >= a.heads) return;

  const int pair = lane / 4 * 8 + lane % 4;  // The first of the lane's two, which are 4 pairs apart.
  const bool rotates = a.rotary != nullptr && run % kRuns == kRuns - 1 && pair >= kRopePairs;
  float2 angles[2] = {};
  for (int i = 0; i < 2 && rotates; ++i) angles[i] = angle_of(a, split.token, pair - kRopePairs + 4 * i);

  Combined combined;
#pragma unroll 1
  for (int first = way; first < split.count; first += kAtOnce * kWays) {
    float4 sums[kAtOnce];
    float2 peaks_and_totals[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      peaks_and_totals[i] = {OnlineSoftmax::kNothingSeen, 0};
      sums[i] = {};
      const int index = first + i * kWays;
      if (index >= split.count) continue;
      const int first_head = partial_of(split.first_team + index, index == 0) * a.heads;
      peaks_and_totals[i] = a.schedule.peaks_and_totals[first_head + head];
      sums[i] = a.schedule.partial_sums[(first_head * kRuns + run) * kWarp + lane];
    }
    float peak = combined.peak;
    for (const float2& part : peaks_and_totals) peak = fmaxf(peak, part.x);
    combined.raise_peak(peak);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) combined.add_below_peak(sums[i], peaks_and_totals[i]);
  }

  if constexpr (kWays > 1) {
    static_assert(kWays == kCombineWarps);
    __shared__ float4 sums_of_way[kWays][kWarp];
    __shared__ float2 softmax_of_way[kWays];
    sums_of_way[way][lane] = combined.sums;
    if (lane == 0) softmax_of_way[way] = {combined.peak, combined.total};
    __syncthreads();
    if (way > 0) return;
    combined.raise_peak(lanes_max<kWays>(softmax_of_way[lane % kWays].x));
#pragma unroll
    for (int i = 1; i < kWays; ++i) combined.add_below_peak(sums_of_way[i][lane], softmax_of_way[i]);
  }

  const float factor = inverse_total(combined.peak, combined.total, sink);
  const float4& sums = combined.sums;
  float4 v{sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  if (rotates) rotate_back(v.x, v.y, angles[0]), rotate_back(v.z, v.w, angles[1]);
  const int64_t out_run = int64_t{split.token} * a.heads * kRuns + run;
  const int64_t place = out_run * (kScaleBlock / 2) + pair;
  if (a.out_scales == nullptr) {
    static_cast<uint32_t*>(a.out)[place] = pack_bf16(v.x, v.y);
    static_cast<uint32_t*>(a.out)[place + 4] = pack_bf16(v.z, v.w);
    return;
  }
  const float scale =
      fp8_scale_for(lanes_max(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)))));
  const float inverse = __fdividef(1, scale);
  if (lane == 0) a.out_scales[out_run] = scale;
  static_cast<uint16_t*>(a.out)[place] = pack_fp8(v.x * inverse, v.y * inverse);
  static_cast<uint16_t*>(a.out)[place + 4] = pack_fp8(v.z * inverse, v.w * inverse);
}

Table table_of(const RowTable& table) {
  const RowLists& lists = table.chosen;
  if (!lists) return {};
  require(lists.rows.size(0) * lists.rows.stride(0) <= INT_MAX, "lists of ", lists.rows.shape(),
          " rows are too long for sparse attention");
  return {.values = table.values.data<uint8_t>(),
          .rows = lists.rows.data<int>(),
          .counts = lists.counts.data<int>(),
          .starts = lists.starts.data<int>(),
          .stride = static_cast<int>(lists.rows.stride(0)),
          .step = lists.step};
}

void require_supported(const SparseAttention& op) {
  const auto& [first, second] = op.tables;
  require(first.values.size(-1) == kChannels && (!op.rotary || op.rotary.size(1) == kRopeChannels) &&
              (!op.rope_queries || first.rope_keys.size(-1) == kRopeChannels),
          "CUDA's sparse attention takes rows of ", kChannels, " channels and RoPE on ", kRopeChannels);
  require(!op.rope_queries || (!second.chosen && !op.normalizes_queries && !op.rotary),
          "sparse attention with rope keys has one table, and no norm or rotation");
  require(!second.chosen || second.values.dtype() == first.values.dtype(),
          "sparse attention's tables must have one type");
}

/// The heads that all partials have room for.
int64_t partial_heads(int sm_count) { return int64_t{2} * kHeadsOnSm * sm_count; }

}  // namespace

int64_t sparse_attention_scratch_bytes(int sm_count) {
  return partial_heads(sm_count) * (kChannels * sizeof(float) + sizeof(float2)) +
         kMostBlocksPerSm * sm_count * sizeof(Split);
}

Arguments sparse::arguments_of(const Queue& queue, const SparseAttention& op, const BlockShape& block,
                               void* scratch) {
  // Beyond these, whole tokens balance well enough, and finding a team's range would take too long.
  constexpr int kMostSplitRounds = 8;
  constexpr int kMostSplitTokens = 512;
  require_supported(op);
  const int tokens = extent(op.queries, 0);
  const int heads = extent(op.queries, 1) / kChannels;
  const int team_blocks = ceil_div(heads, block.heads);
  const int teams = std::max(queue.sm_count * block.blocks_per_sm / team_blocks, 1);
  auto* const sums = static_cast<float4*>(scratch);
  auto* const totals = reinterpret_cast<float2*>(sums + partial_heads(queue.sm_count) * kChannels / 4);
  return {
      .queries = op.queries.data<Bf16>(),
      .query_stride = op.queries.stride(0),
      .rope_queries = op.rope_queries.data<Bf16>(),
      .rope_keys = op.rope_queries ? op.tables[0].rope_keys.data<Bf16>() : nullptr,
      .tables = {table_of(op.tables[0]), table_of(op.tables[1])},
      .tokens = tokens,
      .heads = heads,
      .is_fp8 = op.tables[0].values.dtype() == DType::kFP8,
      .normalizes = op.normalizes_queries,
      .epsilon = op.epsilon,
      .log2_scale = op.scale * kLog2E,
      .sinks = op.sinks.data<float>(),
      .rotary = op.rotary.data<float>(),
      .out = op.out.values.data(),
      .out_scales = op.out.scales.data<float>(),
      .schedule = {.team_blocks = team_blocks,
                   .teams = tokens == 0 ? 0 : teams,
                   .token_teams = std::max(teams / std::max(tokens, 1), 1),
                   .least_share = block.least_share,
                   .may_split = teams > 1 && tokens <= std::min(kMostSplitRounds * teams, kMostSplitTokens),
                   .splits = reinterpret_cast<Split*>(totals + partial_heads(queue.sm_count)),
                   .partial_sums = sums,
                   .peaks_and_totals = totals},
      .abort_flag = queue.abort_flag};
}

void sparse::combine(const Queue& queue, const Arguments& a) {
  if (!a.schedule.may_split) return;
  const bool has_many_parts = a.schedule.token_teams > 4;
  const int ways = has_many_parts && a.tokens * a.heads <= queue.sm_count ? kCombineWarps : 1;
  const auto kernel = ways > 1         ? sparse_combine_kernel<kCombineWarps, 4>
                      : has_many_parts ? sparse_combine_kernel<1, 16>
                                       : sparse_combine_kernel<1, 4>;
  launch(
      queue, kernel,
      {.blocks = dim3(ceil_div(a.heads * kRuns * ways, kCombineWarps), std::min(a.tokens, a.schedule.teams)),
       .threads = kCombineWarps * kWarp,
       .max_carveout = true},
      a);
}

}  // namespace shunter::cuda
