// The exact top k of each token's scores, by radix select. A block takes one token at a time.
//
// The best k keys lie in the k groups with the best maxima. So a long row is never read whole: the block
// chooses among the maxima, and reads only those groups. What passes goes to shared memory, where the choice
// is finished and sorted by position.

#include "ops/cuda/indexer/block_scan.cuh"
#include "ops/cuda/indexer/plan.h"
#include "ops/cuda/launch/launch.cuh"

namespace shunter::cuda {
namespace {

constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kMostCandidates = 3 * kMaxIndexerTopK;
constexpr uint32_t kRankOfInfinity = 0xFF800000U;

/// A score above its key's inverted number. No two are equal, and the larger is the better.
using Entry = uint64_t;

__device__ Entry entry_of(uint32_t rank, uint32_t key) { return Entry{rank} << 32 | ~key; }
__device__ int key_of(Entry entry) { return static_cast<int>(~static_cast<uint32_t>(entry)); }

/// Choosing a few groups too many often saves a pass over the maxima.
__host__ __device__ constexpr int most_groups(int top_k) { return top_k + top_k / 8; }

/// The k-th best entry is one of the `inside` that lie in [low, low + 2^bits), and `above` lie higher.
struct Cut {
  int inside;
  int above = 0;
  int bits = 64;
  Entry low = 0;
};

struct Arguments {
  IndexerPlan plan;
  int round;
  int* rows;
  int* counts;
  Bf16* poisoned;
  int64_t poisoned_stride;
};

template <int kThreads>
struct Shared {
  Entry candidates[kMostCandidates];
  int histogram[kBins];                      // All 0 between uses.
  int chosen[most_groups(kMaxIndexerTopK)];  // Groups, and later keys.
  int warp_sums[kThreads / kWarp];
  int candidate_count;
  int cut_bin;
  int cut_above;
  int cut_inside;
};

/// A token's scores or maxima in global memory.
struct Ranks {
  const uint32_t* data;
  int count;          // A multiple of 4.
  int keys_each;      // A maximum's entry takes its group's last key, so that the group has one as good.
  const int* groups;  // If not null, only these groups of scores.
};

template <int kThreads>
class Selection {
 public:
  __device__ Selection(Shared<kThreads>& shared, int top_k) : shared_(shared), top_k_(top_k) {}

  /// Leaves the best entries among the candidates, and returns the least of them or a bound just below it.
  __device__ Entry choose(const uint32_t* scores, const uint32_t* maxima, int tiles) {
    const int groups = tiles * (kIndexerTileKeys / kIndexerGroupKeys);
    Ranks ranks{scores, tiles * kIndexerTileKeys, 1, nullptr};
    // The last three groups may be padding.
    bool reads_maxima = groups > top_k_ + top_k_ / 2 + 3;
    if (reads_maxima) ranks = {maxima, groups, kIndexerGroupKeys, nullptr};
    __syncthreads();
    // One loop serves the maxima and the scores, because code that runs once is slow to fetch.
    Cut cut{ranks.count};
    for (bool has_bound = false;;) {
      if (!has_bound) {
        narrow(cut, reads_maxima ? most_groups(top_k_) : kMostCandidates, [&](const auto& visit) {
          for_ranks(ranks, [&](const Entry(&entries)[4]) {
            for (const Entry entry : entries) visit(entry);
          });
        });
      }
      gather(ranks, cut.low);
      if (reads_maxima) {
        for_candidates(
            [&](Entry entry, int index) { shared_.chosen[index] = key_of(entry) / kIndexerGroupKeys; });
        ranks = {scores, candidates_ * kIndexerGroupKeys, 1, shared_.chosen};
      } else if (candidates_ > kMostCandidates) {
        cut = {ranks.count};
      } else {
        if (has_bound) cut = {candidates_};
        break;
      }
      has_bound = reads_maxima;
      reads_maxima = false;
    }
    narrow(cut, top_k_, [&](const auto& visit) { for_candidates([&](Entry entry, int) { visit(entry); }); });
    return cut.low;
  }

  /// Writes row_of(key) to `list` for the candidates from `least` up, in order of their keys, which are below
  /// `key_count`. It sorts them into bins, and then counts the smaller keys in the same bin. Returns whether
  /// any of their scores is infinite or NaN.
  __device__ bool sort(Entry least, int key_count, const auto& row_of, int* list) {
    const int shift = max(32 - __clz(key_count - 1) - kDigitBits, 0);
    int* bins = shared_.histogram;
    bool has_fault = false;
    for_candidates([&](Entry entry, int) {
      if (entry >= least) atomicAdd(&bins[key_of(entry) >> shift], 1);
      has_fault |= entry >> 32 >= kRankOfInfinity;
    });
    scan_bins</*kFromTop=*/false>([&](int bin, int before, int /*count*/) { bins[bin] = before; });
    for_candidates([&](Entry entry, int) {
      if (entry >= least) shared_.chosen[atomicAdd(&bins[key_of(entry) >> shift], 1)] = key_of(entry);
    });
    __syncthreads();
    constexpr int kEach = kMaxIndexerTopK / kThreads;
    int keys[kEach];
    int rows[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      keys[i] = shared_.chosen[min(static_cast<int>(threadIdx.x) + i * kThreads, top_k_ - 1)];
      rows[i] = row_of(keys[i]);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (threadIdx.x + i * kThreads >= top_k_) break;
      const int bin = keys[i] >> shift;
      const int end = bins[bin];
      int place = bin > 0 ? bins[bin - 1] : 0;
#pragma unroll 1
      for (int other = place; other < end; ++other) place += shared_.chosen[other] < keys[i];
      list[place] = rows[i];
    }
    has_fault = __syncthreads_or(has_fault);
    clear_histogram();
    return has_fault;
  }

  /// A barrier must follow before the next use.
  __device__ void clear_histogram() {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) shared_.histogram[bin] = 0;
  }

 private:
  static constexpr int kInFlight = 4;  // The loads that a thread makes before it uses any.

  /// Calls visit(entry, its index).
  __device__ void for_candidates(const auto& visit) {
#pragma unroll 1
    for (int first = threadIdx.x; first < candidates_; first += kInFlight * kThreads) {
      Entry entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        entries[i] = shared_.candidates[min(first + i * kThreads, candidates_ - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < candidates_) visit(entries[i], first + i * kThreads);
      }
    }
  }

  /// Calls visit(entries) for each four.
  __device__ static void for_ranks(const Ranks& ranks, const auto& visit) {
    constexpr int kGroupVectors = kIndexerGroupKeys / 4;
    const int vectors = ranks.count / 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < vectors; first += kInFlight * kThreads) {
      uint4 loaded[kInFlight];
      uint32_t places[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t vector = min(first + i * kThreads, vectors - 1);
        places[i] = ranks.groups == nullptr
                        ? vector
                        : ranks.groups[vector / kGroupVectors] * kGroupVectors + vector % kGroupVectors;
        loaded[i] = reinterpret_cast<const uint4*>(ranks.data)[places[i]];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads >= vectors) break;
        Entry entries[4];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          entries[j] = entry_of(word_of(loaded[i], j), (4 * places[i] + j + 1) * ranks.keys_each - 1);
        visit(entries);
      }
    }
  }

  /// Calls visit(bin, the sum of the bins before it, its count) for each bin, between two barriers.
  template <bool kFromTop>
  __device__ void scan_bins(const auto& visit) {
    constexpr int kEach = kBins / kThreads;
    const auto bin_at = [](int i) { return (threadIdx.x * kEach + i) ^ (kFromTop ? kBins - 1 : 0); };
    __syncthreads();
    int counts[kEach];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) own += counts[i] = shared_.histogram[bin_at(i)];
    int total;
    int before = block_running_sum(own, shared_.warp_sums, total) - own;
#pragma unroll
    for (int i = 0; i < kEach; before += counts[i++]) visit(bin_at(i), before, counts[i]);
    __syncthreads();
  }

  /// Fixes one more digit of the k-th best entry in each pass, until at most `limit` are from `cut.low` up.
  __device__ void narrow(Cut& cut, int limit, const auto& for_entries) {
    while (cut.above + cut.inside > limit) {
      const int bits = max(cut.bits - kDigitBits, 0);
      if (cut.bits == 64) {
        for_entries([&](Entry entry) { atomicAdd(&shared_.histogram[entry >> (64 - kDigitBits)], 1); });
      } else {
        const Entry width = Entry{1} << cut.bits;
        for_entries([&](Entry entry) {
          if (entry - cut.low < width) atomicAdd(&shared_.histogram[(entry - cut.low) >> bits], 1);
        });
      }
      scan_bins</*kFromTop=*/true>([&](int bin, int before, int count) {
        shared_.histogram[bin] = 0;
        const int above = cut.above + before;
        if (above >= top_k_ || above + count < top_k_) return;
        shared_.cut_bin = bin;
        shared_.cut_above = above;
        shared_.cut_inside = count;
      });
      cut = {shared_.cut_inside, shared_.cut_above, bits,
             cut.low + (static_cast<Entry>(shared_.cut_bin) << bits)};
    }
  }

  /// Makes the entries from `bound` up the candidates, in any order. It counts those that do not fit, too.
  __device__ void gather(const Ranks& ranks, Entry bound) {
    __syncthreads();
    if (threadIdx.x == 0) shared_.candidate_count = 0;
    __syncthreads();
    for_ranks(ranks, [&](const Entry(&entries)[4]) {
      int passing = 0;
      for (const Entry entry : entries) passing += entry >= bound;
      if (passing == 0) return;
      int place = atomicAdd(&shared_.candidate_count, passing);
      if (place + passing > kMostCandidates) return;
      for (const Entry entry : entries) {
        if (entry >= bound) shared_.candidates[place++] = entry;
      }
    });
    __syncthreads();
    candidates_ = shared_.candidate_count;
  }

  Shared<kThreads>& shared_;
  int top_k_;
  int candidates_ = 0;
};

template <int kThreads, int kBlocksOfSm>
__global__ void __launch_bounds__(kThreads, kBlocksOfSm)
    list_best_keys_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint8_t memory[];
  const IndexerPlan& plan = a.plan;
  Selection<kThreads> selection(*reinterpret_cast<Shared<kThreads>*>(memory), plan.top_k);
  selection.clear_histogram();
  pdl_wait();
  const int end = plan.rounds[a.round + 1].token;
  for (int token = plan.rounds[a.round].token + blockIdx.x; token < end; token += gridDim.x) {
    const TokenPlan own = plan.tokens[token];
    const int visible = plan.visible_keys(own.position);
    int* list = a.rows + int64_t{token} * plan.top_k;
    const auto row_of = [&](unsigned key) {
      const unsigned position = key << plan.ratio_shift;
      const int page = __ldg(plan.pages + own.first_page + position / kPageTokens);
      return (page * kPageTokens + position % kPageTokens) >> plan.ratio_shift;
    };
    if (threadIdx.x == 0) a.counts[token] = min(visible, plan.top_k);
    if (visible <= plan.top_k) {
      for (int key = threadIdx.x; key < visible; key += kThreads) list[key] = row_of(key);
      continue;
    }
    const Entry least =
        selection.choose(plan.scores + own.first_tile * kIndexerTileKeys,
                         plan.maxima + own.first_tile * (kIndexerTileKeys / kIndexerGroupKeys),
                         ceil_div(visible, kIndexerTileKeys));
    if (selection.sort(least, visible, row_of, list) && threadIdx.x == 0)
      a.poisoned[token * a.poisoned_stride] = __float2bfloat16(NAN);
  }
}

// One block a list.
__global__ void gather_lists_kernel(const int* rows, const int* counts, const int* tokens, int top_k,
                                    int* out_rows, int* out_counts) {
  pdl_wait();
  const int64_t token = tokens[blockIdx.x];
  const int count = counts[token];
  if (threadIdx.x == 0) out_counts[blockIdx.x] = count;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    out_rows[int64_t{blockIdx.x} * top_k + i] = rows[token * top_k + i];
}

template <int kThreads, int kBlocksOfSm>
void launch_selection(const Queue& queue, int tokens, const Arguments& arguments) {
  launch(queue, list_best_keys_kernel<kThreads, kBlocksOfSm>,
         {.blocks = dim3(min(tokens, kBlocksOfSm * queue.sm_count)),
          .threads = kThreads,
          .shared_bytes = sizeof(Shared<kThreads>)},
         arguments);
}

}  // namespace

void list_best_keys(const Queue& queue, const SelectKeys& op, const IndexerPlan& plan, int round) {
  const Arguments arguments{plan,
                            round,
                            op.rows.data<int>(),
                            op.counts.data<int>(),
                            op.poisoned.data<Bf16>(),
                            op.poisoned.stride(0)};
  // A large block finishes one token sooner, and two smaller ones hide each other's barriers.
  const int tokens = op.batch.token_count;
  tokens <= queue.sm_count* plan.round_count ? launch_selection<1024, 1>(queue, tokens, arguments)
                                             : launch_selection<512, 2>(queue, tokens, arguments);
}

void gather_lists(const Queue& queue, const GatherLists& op) {
  launch(queue, gather_lists_kernel, {.blocks = dim3(extent(op.tokens, 0)), .threads = 512},
         op.rows.data<int>(), op.counts.data<int>(), op.tokens.data<int>(), extent(op.rows, 1),
         op.out_rows.data<int>(), op.out_counts.data<int>());
}

}  // namespace shunter::cuda
