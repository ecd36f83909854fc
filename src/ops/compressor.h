#pragma once

#include "ops/batch.h"
#include "ops/gemm.h"

// What DeepSeek-V4's attention does before it attends, in the notation of ops.h. A token has one row of C
// channels, which is every head's key and value. RoPE is interleaved, and turns a row's last channels.
namespace shunter {

/// The two ratios of tokens to compressed entries. Entries overlap at the first, and an indexer picks among
/// them. At the second a token attends to them all.
inline constexpr int kSparseRatio = 4;
inline constexpr int kDenseRatio = 128;

/// The tokens that one entry pools.
SHUNTER_HOST_DEVICE constexpr int pooled_tokens(int ratio) {
  return ratio == kSparseRatio ? 2 * ratio : ratio;
}

/// One layer's cache. A ring has a row for each slot and then for each snapshot, with position p at p % ring.
/// Later tokens overwrite rejected drafts, both there and among the entries, so nothing is ever undone.
struct CompressedCache {
  Tensor window;     // ACT, or FP8 with no scale: [rows, 1, ring, C]
  Tensor projected;  // F32 [rows, 1, ring, W]: the compressors' inputs. Absent in a layer without them.
  // In the window's type: [pages, 1, entries_in_page, C]. An entry lies in the page of its last token.
  Tensor entries;

  /// After a decode span, the rings can resume at any of its positions. An MTP layer's window must also
  /// outlast the passes that draft from there.
  static constexpr int64_t window_ring(int64_t window) { return window + kMaxDrafts + kMaxDrafts; }
  static constexpr int64_t projected_ring(int ratio) { return pooled_tokens(ratio) + kMaxDrafts; }
  static constexpr int64_t entries_in_page(int ratio) { return ceil_div(kPageTokens, ratio); }
};

/// Pools tokens into one entry of D channels: each channel is the tokens' values under the softmax of their
/// gates + bias. An RMS norm follows, and RoPE for the first position of the entry's own run of tokens.
///
/// At kSparseRatio values and gates are 2D wide. An entry pools the first halves of the run before its own,
/// if there is one, and the second halves of its own.
struct Compressor {
  int value_column = 0;  // Where its values and its gates start in a row of `projected`.
  int gate_column = 0;
  Tensor bias;  // F32 [ratio, D or 2D], for each place in a run
  Tensor norm;  // F32 [D]

  explicit operator bool() const { return static_cast<bool>(norm); }
};

/// Normalises the low-rank query, puts each token's row into the window, pools the entries that this step's
/// tokens complete, and lists what each token attends to.
///
/// Padding changes no cache and gets empty lists. Attention reads FP8's NaN as a number, so a row or an entry
/// that is not finite also makes its token's query NaN.
struct CompressAndCache {
  Batch batch;
  Tensor queries;     // ACT [T, Q], strided
  Tensor query_norm;  // F32 [Q]
  Tensor keys;        // ACT [T, C], strided
  Tensor key_norm;    // F32 [C]
  float epsilon = 0;
  Tensor rotary;  // from RotaryTable
  CompressedCache cache;

  int ratio = 0;       // 0 in a layer that has only the window
  Tensor projected;    // F32 [T, W or more], strided
  Compressor entries;  // It writes to the cache.
  Compressor indexer;  // Optional. It writes to `index_keys`.
  Tensor frequencies;  // These two made `rotary`.
  float rope_scale = 1;

  Matrix normed_queries;  // out, ACT or FP8 [T, Q]
  Tensor index_keys;      // out, ACT [T, D]. Only the rows of tokens that complete an entry are written.
  // Workspace in the window's type, [T + S * ring, C]: the step's rows, and then each span's earlier ring.
  Tensor staged;
  Tensor window_rows;    // out, I32 [T, window]: rows of `window_table()`, oldest first
  Tensor window_counts;  // out, I32 [T]
  // out, I32 [T], at kDenseRatio. The token's entries are in `entry_counts` pages of `Batch::pages`, which
  // start at `entry_starts` and are kDenseRatio / kPageTokens apart.
  Tensor entry_starts;
  Tensor entry_counts;
  // out, optional: the Grouping with which `Gemm` multiplies each row of (token, group of heads) by that
  // group's output matrix.
  Tensor groups;      // [G] of ExpertGroup
  Tensor group_rows;  // I32 [G * T]

  /// A prefill span overwrites ring entries that its first tokens attend to. So a step that has one reads a
  /// copy of the rings.
  [[nodiscard]] bool is_staged() const { return batch.decode_count < batch.span_count(); }
  [[nodiscard]] Tensor window_table() const { return is_staged() ? staged : cache.window; }
};

/// The indexing of `CompressAndCache`, which both back ends share.
class CompressorPlan {
 public:
  /// A span, as the positions [start, end) whose first is in row `first_row` of the activations.
  struct Sequence {
    Span span;
    int index;
    int first_row;
    int start;
    int end;

    [[nodiscard]] SHUNTER_HOST_DEVICE int position_of(int row) const { return start + row - first_row; }
    [[nodiscard]] SHUNTER_HOST_DEVICE int row_of(int position) const { return first_row + position - start; }
    [[nodiscard]] SHUNTER_HOST_DEVICE bool has(int row) const { return end > 0 && position_of(row) < end; }
    /// The row of the rings that holds the positions before `start`.
    [[nodiscard]] SHUNTER_HOST_DEVICE int earlier_state() const {
      return span.snapshots.from_row != 0 ? span.snapshots.from_row : span.slot;
    }
    /// The row of the activations that a ring's `entry` must hold after `length` tokens, or -1 if it keeps
    /// what it had.
    [[nodiscard]] SHUNTER_HOST_DEVICE int row_for(int entry, int ring, int length) const {
      const int position = length - 1 - (length - 1 - entry + ring) % ring;
      return position >= start ? row_of(position) : -1;
    }
  };

  explicit CompressorPlan(const CompressAndCache& op)
      : spans_(op.batch.spans.data<Span>()),
        pages_(op.batch.pages.data<int32_t>()),
        span_count_(op.batch.span_count()),
        decode_count_(op.batch.decode_count),
        decode_width_(op.batch.decode_width),
        skipped_tokens_(op.batch.skipped_tokens),
        tokens_(op.batch.token_count),
        ratio_(op.ratio),
        window_(static_cast<int>(op.window_rows.size(1))),
        ring_(static_cast<int>(op.cache.window.size(2))),
        group_count_(op.groups ? static_cast<int>(op.groups.size(0)) : 0),
        window_rows_(op.window_rows.data<int32_t>()),
        window_counts_(op.window_counts.data<int32_t>()),
        entry_starts_(op.entry_starts.data<int32_t>()),
        entry_counts_(op.entry_counts.data<int32_t>()),
        groups_(op.groups.data<ExpertGroup>()),
        group_rows_(op.group_rows.data<int32_t>()) {}

  [[nodiscard]] SHUNTER_HOST_DEVICE Sequence sequence(int index) const {
    const Span span = spans_[index];
    return {span, index, span.first_token - skipped_tokens_, span.length - span.token_count, span.length};
  }

  /// The last sequence that starts at or before this row of the activations.
  [[nodiscard]] SHUNTER_HOST_DEVICE Sequence sequence_of(int row) const {
    if (row < decode_count_ * decode_width_) return sequence(row / decode_width_);
    int low = decode_count_ < span_count_ ? decode_count_ : span_count_ - 1;
    for (int high = span_count_ - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      if (spans_[middle].first_token - skipped_tokens_ <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return sequence(low);
  }

  [[nodiscard]] SHUNTER_HOST_DEVICE bool completes_entry(const Sequence& sequence, int row) const {
    return ratio_ > 0 && sequence.has(row) && (sequence.position_of(row) + 1) % ratio_ == 0;
  }

  /// The row of the cache's entries for the one that `position` completes.
  [[nodiscard]] SHUNTER_HOST_DEVICE int64_t entry_row(const Sequence& sequence, int position) const {
    const int64_t page = pages_[sequence.span.first_page + position / kPageTokens];
    return page * ceil_div(kPageTokens, ratio_) + position % kPageTokens / ratio_;
  }

  /// The row of `staged` that gets this entry of a sequence's earlier ring.
  [[nodiscard]] SHUNTER_HOST_DEVICE int staged_row(const Sequence& sequence, int entry) const {
    return tokens_ + sequence.index * ring_ + entry;
  }

  /// The row of the op's `window_table()` that holds `position`.
  [[nodiscard]] SHUNTER_HOST_DEVICE int window_row(const Sequence& sequence, int position) const {
    if (decode_count_ == span_count_) return sequence.span.slot * ring_ + position % ring_;
    return position >= sequence.start ? sequence.row_of(position) : staged_row(sequence, position % ring_);
  }

  /// Writes one token's lists. `lanes` callers share the work, each with its own `lane`.
  SHUNTER_HOST_DEVICE void write_lists(const Sequence& sequence, int row, int lane, int lanes) const {
    const int seen = sequence.has(row) ? sequence.position_of(row) + 1 : 0;
    const int count = seen < window_ ? seen : window_;
    for (int item = lane; item < count; item += lanes)
      window_rows_[int64_t{row} * window_ + item] = window_row(sequence, seen - count + item);
    for (int group = lane; group < group_count_; group += lanes) {
      group_rows_[group * tokens_ + row] = row * group_count_ + group;
      if (row == 0) groups_[group] = {group, group * tokens_, tokens_};
    }
    if (lane > 0) return;
    window_counts_[row] = count;
    if (entry_counts_ == nullptr) return;
    entry_starts_[row] = sequence.span.first_page + kDenseRatio / kPageTokens - 1;
    entry_counts_[row] = seen / kDenseRatio;
  }

 private:
  const Span* spans_;
  const int32_t* pages_;
  int span_count_;
  int decode_count_;
  int decode_width_;
  int skipped_tokens_;
  int tokens_;
  int ratio_;
  int window_;
  int ring_;
  int group_count_;
  int32_t* window_rows_;
  int32_t* window_counts_;
  int32_t* entry_starts_;
  int32_t* entry_counts_;
  ExpertGroup* groups_;
  int32_t* group_rows_;
};

}  // namespace shunter
