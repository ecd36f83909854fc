#include "ops/compressor.h"

#include <algorithm>

#include "support/backend.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

struct CompressorCase {
  int ratio;
  int64_t window;
  int64_t query_rank;
  int decode_width;
  DType cache_type;
  bool quantizes;
};

/// Takes a few sequences through random chunks, drafts and snapshots. What each token gets is compared with
/// what follows from its sequence's whole text.
class CompressorTrial {
 public:
  static constexpr int kSequences = 3;
  static constexpr int kPages = 5;
  static constexpr int kLength = kPages * kPageTokens;
  static constexpr int64_t kWidth = 512;
  static constexpr int64_t kIndexWidth = 128;
  static constexpr int64_t kPairs = 32;
  static constexpr int64_t kGroups = 3;
  static constexpr float kEpsilon = 0.01F;
  static constexpr float kRopeScale = 1.1F;

  CompressorTrial(OpTest& test, const CompressorCase& sizes)
      : test_(test),
        sizes_(sizes),
        runs_(sizes.ratio == kSparseRatio ? 2 : 1),
        columns_(2 * runs_ * (kWidth + (sizes.ratio == kSparseRatio ? kIndexWidth : 0))),
        pages_(test.random().permutation(int64_t{kSequences} * kPages)),
        query_norm_(test.random_input(DType::kF32, {sizes.query_rank}, 0.3F, 1)),
        key_norm_(test.random_input(DType::kF32, {kWidth}, 0.3F, 1)),
        frequencies_(test.random_input(DType::kF32, {kPairs}, 0.1F, 0.3F)),
        keys_(test.random_input(OpTest::act(), {kSequences, kLength, kWidth}).values),
        projected_(test.random().bells(int64_t{kSequences} * kLength * columns_, 2)),
        entries_(pooling(0, kWidth)),
        indexer_(sizes.ratio == kSparseRatio ? pooling(2 * runs_ * kWidth, kIndexWidth) : Pooling{}) {
    constexpr int64_t kStates = int64_t{2} * kSequences;
    cache_.window =
        test.poisoned(sizes.cache_type, {kStates, 1, CompressedCache::window_ring(sizes.window), kWidth});
    if (sizes.ratio == 0) return;
    cache_.projected =
        test.poisoned(DType::kF32, {kStates, 1, CompressedCache::projected_ring(sizes.ratio), columns_});
    cache_.entries = test.poisoned(
        sizes.cache_type, {std::ssize(pages_), 1, CompressedCache::entries_in_page(sizes.ratio), kWidth});
  }

  void run() {
    for (int step = 0; step < 14; ++step) {
      plan(/*only_decodes=*/step % 2 == 1);
      const CompressAndCache op = op_of_step();
      test_.ops().compress_and_cache(op);
      check_step(op);
    }
    test_.check("entries that were compared").that(0, 0, compared_, sizes_.ratio == 0 || compared_ >= 3);
    test_.check("snapshots that were resumed").that(0, 0, resumed_, resumed_ >= 2);
  }

  /// One token's row overflows, and another's gate. Only those two get a NaN.
  void run_overflow() {
    spans_ = {{.token_count = kDenseRatio, .length = kDenseRatio}};
    decode_count_ = skipped_ = 0;
    tokens_.clear();
    for (int position = 0; position < kDenseRatio; ++position) tokens_.push_back({0, position});
    keys_[5 * kWidth + 7] = INFINITY;
    projected_[(kDenseRatio - 1) * columns_ + entries_.op.gate_column + runs_ * kWidth - 1] = -INFINITY;
    const CompressAndCache op = op_of_step();
    test_.ops().compress_and_cache(op);
    const auto queries = test_.floats(op.normed_queries.values);
    for (int token = 0; token < kDenseRatio; ++token) {
      const float first = queries[token * sizes_.query_rank];
      test_.check("NaN").that(token, 0, first, std::isnan(first) == (token == 5 || token == kDenseRatio - 1));
    }
  }

 private:
  struct Pooling {
    Compressor op;
    Input bias;
    Input norm;
  };
  /// A row of a step. A rejected draft has a position, but other inputs than the text's.
  struct Token {
    int sequence = -1;
    int position = 0;
    bool is_rejected = false;
  };

  Pooling pooling(int64_t column, int64_t width) {
    if (sizes_.ratio == 0) return {};
    const Input bias = test_.random_input(DType::kF32, {sizes_.ratio, runs_ * width});
    const Input norm = test_.random_input(DType::kF32, {width}, 0.3F, 1);
    return {{static_cast<int>(column), static_cast<int>(column + runs_ * width), bias.tensor, norm.tensor},
            bias,
            norm};
  }

  void plan(bool only_decodes) {
    Random& random = test_.random();
    spans_.clear();
    tokens_.clear();
    skipped_ = only_decodes ? 2 * sizes_.decode_width : 0;
    const int decoding = only_decodes ? kSequences : random.between(0, kSequences - 1);
    const auto order = random.permutation(kSequences);
    add_padding(sizes_.decode_width);
    for (int index = 0; index < kSequences; ++index) add_span(order[index], index < decoding);
    decode_count_ = 1 + decoding;
    if (only_decodes) return;
    add_padding(1);
    tokens_.resize(tokens_.size() + 2);
  }

  void add_padding(int count) {
    spans_.push_back({.first_token = skipped_ + static_cast<int>(tokens_.size()), .token_count = count});
    tokens_.resize(tokens_.size() + count);
  }

  void add_span(int sequence, bool decodes) {
    Random& random = test_.random();
    int& length = lengths_.at(sequence);
    int& snapshot = snapshots_.at(sequence);
    Span span{.slot = sequence,
              .first_token = skipped_ + static_cast<int>(tokens_.size()),
              .first_page = sequence * kPages};
    if (length > kLength - 2 * kMaxDrafts || (snapshot > 0 && random.between(0, 3) == 0)) {
      length = snapshot;
      span.snapshots.from_row = snapshot > 0 ? kSequences + sequence : 0;
      resumed_ += snapshot > 0 ? 1 : 0;
      for (const Tensor& rings : {cache_.window, cache_.projected}) {
        if (rings) test_.stream().zero(rings[sequence].data(), rings[sequence].bytes());
      }
    }
    span.token_count = decodes ? sizes_.decode_width : random.between(1, std::min(200, kLength - length));
    span.length = length + span.token_count;
    const int boundary = span.length / kPageTokens * kPageTokens;
    if (!decodes && boundary > length && boundary < kLength && span.snapshots.from_row == 0) {
      snapshot = boundary;
      span.snapshots.to[random.between(0, kMostSnapshots - 1)] = {kSequences + sequence, boundary};
    }
    const int kept = decodes ? random.between(1, span.token_count) : span.token_count;
    for (int token = 0; token < span.token_count; ++token)
      tokens_.push_back({sequence, length + token, token >= kept});
    length += kept;
    spans_.push_back(span);
  }

  /// The step's rows of `text`, with NaN in some further columns and in padding.
  Tensor rows_of(const std::vector<float>& text, int64_t width, DType dtype) {
    constexpr int64_t kSpare = 8;
    std::vector<float> rows(tokens_.size() * (kSpare + width), NAN);
    for (int64_t row = 0; row < std::ssize(tokens_); ++row) {
      const Token& token = tokens_[row];
      if (token.sequence < 0) continue;
      const int position = token.is_rejected ? kLength - 1 - token.position : token.position;
      std::copy_n(&text[(token.sequence * kLength + position) * width], width, &rows[row * (kSpare + width)]);
    }
    return test_.input(rows, dtype, {std::ssize(tokens_), kSpare + width}).tensor;
  }

  CompressAndCache op_of_step() {
    const int64_t tokens = std::ssize(tokens_);
    const auto words = [&](const Shape& shape, bool is_wanted = true) {
      return is_wanted ? test_.poisoned(DType::kI32, shape) : Tensor();
    };
    std::vector<int32_t> positions;
    positions.reserve(tokens);
    for (const Token& token : tokens_) positions.push_back(token.position);
    const Tensor rotary = test_.poisoned(DType::kF32, {tokens, 2 * kPairs});
    test_.ops().rotary_table({test_.upload(positions), frequencies_.tensor, kRopeScale, rotary});
    queries_ = test_.random_input(OpTest::act(), {tokens, sizes_.query_rank + 8});
    return {.batch = {test_.upload(spans_), test_.upload(pages_), decode_count_, static_cast<int>(tokens),
                      sizes_.decode_width, skipped_},
            .queries = queries_.tensor.slice(1, 0, sizes_.query_rank),
            .query_norm = query_norm_.tensor,
            .keys = rows_of(keys_, kWidth, OpTest::act()).slice(1, 0, kWidth),
            .key_norm = key_norm_.tensor,
            .epsilon = kEpsilon,
            .rotary = rotary,
            .cache = cache_,
            .ratio = sizes_.ratio,
            .projected = sizes_.ratio > 0 ? rows_of(projected_, columns_, DType::kF32) : Tensor(),
            .entries = entries_.op,
            .indexer = indexer_.op,
            .frequencies = frequencies_.tensor,
            .rope_scale = kRopeScale,
            .normed_queries = test_.poisoned_matrix(sizes_.quantizes ? DType::kFP8 : OpTest::act(), tokens,
                                                    sizes_.query_rank),
            .index_keys = indexer_.op ? test_.poisoned(OpTest::act(), {tokens, kIndexWidth}) : Tensor(),
            .staged = test_.poisoned(sizes_.cache_type,
                                     {tokens + std::ssize(spans_) * cache_.window.size(2), kWidth}),
            .window_rows = words({tokens, sizes_.window}),
            .window_counts = words({tokens}),
            .entry_starts = words({tokens}, sizes_.ratio == kDenseRatio),
            .entry_counts = words({tokens}, sizes_.ratio == kDenseRatio),
            .groups = words({kGroups, kWords<ExpertGroup>}),
            .group_rows = words({kGroups * tokens})};
  }

  [[nodiscard]] std::vector<double> finished(const float* row, const Input& norm, int position) const {
    std::vector<double> result = rms_normalized(row, norm.values, kEpsilon);
    double* pair = &result[result.size() - 2 * kPairs];
    for (const float frequency : frequencies_.values) {
      const double angle = static_cast<float>(position) * frequency;
      const double x = kRopeScale * pair[0];
      const double y = kRopeScale * pair[1];
      *pair++ = x * std::cos(angle) - y * std::sin(angle);
      *pair++ = y * std::cos(angle) + x * std::sin(angle);
    }
    return result;
  }

  [[nodiscard]] std::vector<double> entry_of(const Pooling& pooling, const Token& token) const {
    const int64_t width = std::ssize(pooling.norm.values);
    const int first = token.position + 1 - sizes_.ratio;
    std::vector<float> pooled(width);
    for (int64_t channel = 0; channel < width; ++channel) {
      double sum = 0;
      double total = 0;
      for (int at = runs_ == 2 && first > 0 ? first - sizes_.ratio : first; at <= token.position; ++at) {
        const int64_t column = channel + (runs_ == 2 && at >= first ? width : 0);
        const float* row = &projected_[(token.sequence * kLength + at) * columns_ + column];
        const double weight = std::exp(double{row[pooling.op.gate_column]} +
                                       pooling.bias.values[at % sizes_.ratio * runs_ * width + column]);
        sum += weight * row[pooling.op.value_column];
        total += weight;
      }
      pooled[channel] = static_cast<float>(sum / total);
    }
    return finished(pooled.data(), pooling.norm, first);
  }

  void compare(const char* what, int64_t row, const float* got, const std::vector<double>& wanted,
               DType dtype) {
    Check& check = test_.check(what);
    const double precision = precision_of(dtype);
    for (int64_t i = 0; i < std::ssize(wanted); ++i)
      check.near(row, i, got[i], wanted[i], precision * (1 + std::abs(wanted[i])));
  }

  void check_step(const CompressAndCache& op) {
    check_queries(op);
    check_windows(op);
    if (sizes_.ratio > 0) check_entries(op);
    const auto groups = test_.download<ExpertGroup>(op.groups);
    const auto rows = test_.download(op.group_rows);
    for (const ExpertGroup& group : groups) {
      test_.check("group sizes").equal(group.expert, 0, group.row_count, op.batch.token_count);
      for (int token = 0; token < op.batch.token_count; ++token)
        test_.check("group rows")
            .equal(token, 0, rows.at(group.first_row + token), token * kGroups + group.expert);
    }
  }

  void check_queries(const CompressAndCache& op) {
    const int64_t rank = sizes_.query_rank;
    auto got = test_.floats(op.normed_queries.values);
    const auto scales = sizes_.quantizes ? test_.floats(op.normed_queries.scales) : std::vector<float>();
    for (int64_t row = 0; row < std::ssize(tokens_); ++row) {
      if (tokens_[row].sequence < 0) continue;
      for (int64_t i = 0; sizes_.quantizes && i < rank; ++i)
        got[row * rank + i] *= scales[row * ceil_div(rank, kScaleBlock) + i / kScaleBlock];
      compare("queries", row, &got[row * rank],
              rms_normalized(&queries_.values[row * (rank + 8)], query_norm_.values, kEpsilon),
              op.normed_queries.values.dtype());
    }
  }

  void check_windows(const CompressAndCache& op) {
    const auto table = test_.floats(op.window_table());
    const auto rows = test_.download(op.window_rows);
    const auto counts = test_.download(op.window_counts);
    for (int64_t row = 0; row < std::ssize(tokens_); ++row) {
      const Token& token = tokens_[row];
      const int count =
          token.sequence < 0 ? 0 : std::min(token.position + 1, static_cast<int>(sizes_.window));
      test_.check("window counts").equal(row, 0, counts[row], count);
      if (count == 0 || token.is_rejected) continue;
      // A span's first token reads all that the ring has kept. The others are sampled.
      const bool is_first = tokens_[row - 1].sequence != token.sequence;
      for (int item = count - 1; item >= 0; item -= is_first ? 1 : std::max(count - 1, 1)) {
        const int position = token.position + 1 - count + item;
        compare("window", row, &table.at(rows[row * sizes_.window + item] * kWidth),
                finished(&keys_[(token.sequence * kLength + position) * kWidth], key_norm_, position),
                sizes_.cache_type);
      }
    }
  }

  void check_entries(const CompressAndCache& op) {
    const bool is_sparse = sizes_.ratio == kSparseRatio;
    const auto entries = test_.floats(cache_.entries);
    const auto index_keys = is_sparse ? test_.floats(op.index_keys) : std::vector<float>();
    const auto starts = is_sparse ? std::vector<int32_t>() : test_.download(op.entry_starts);
    const auto counts = is_sparse ? std::vector<int32_t>() : test_.download(op.entry_counts);
    for (int64_t row = 0; row < std::ssize(tokens_); ++row) {
      const Token& token = tokens_[row];
      const int seen = token.sequence < 0 ? 0 : (token.position + 1) / sizes_.ratio;
      if (!is_sparse) test_.check("entry counts").equal(row, 0, counts[row], seen);
      if (seen == 0 || token.is_rejected || (token.position + 1) % sizes_.ratio != 0) continue;
      ++compared_;
      const int64_t page = pages_[token.sequence * kPages + token.position / kPageTokens];
      const int64_t at = is_sparse ? page * 16 + (seen - 1) % 16 : pages_.at(starts[row] + 2 * (seen - 1));
      compare("entries", row, &entries[at * kWidth], entry_of(entries_, token), sizes_.cache_type);
      if (is_sparse)
        compare("index keys", row, &index_keys[row * kIndexWidth], entry_of(indexer_, token), OpTest::act());
    }
  }

  OpTest& test_;
  CompressorCase sizes_;
  int64_t runs_;
  int64_t columns_;
  std::vector<int32_t> pages_;
  Input query_norm_;
  Input key_norm_;
  Input frequencies_;
  // Each sequence's inputs at every position.
  std::vector<float> keys_;
  std::vector<float> projected_;
  Pooling entries_;
  Pooling indexer_;
  CompressedCache cache_;
  std::array<int, kSequences> lengths_{};
  std::array<int, kSequences> snapshots_{};  // The length of each sequence's one snapshot, or 0.
  int compared_ = 0;
  int resumed_ = 0;
  // The current step.
  std::vector<Span> spans_;
  std::vector<Token> tokens_;
  int decode_count_ = 0;
  int skipped_ = 0;
  Input queries_;
};

TEST_P(OpTest, CompressAndCache) {
  for (const CompressorCase& sizes : {CompressorCase{0, 5, 2320, 3, DType::kFP8, true},
                                      CompressorCase{kSparseRatio, 37, 400, kMaxDrafts + 1, act(), false},
                                      CompressorCase{kSparseRatio, 16, 128, 1, DType::kFP8, true},
                                      CompressorCase{kDenseRatio, 128, 128, kMaxDrafts + 1, act(), false}}) {
    run_case(text("ratio=", sizes.ratio, " window=", sizes.window),
             [&] { CompressorTrial(*this, sizes).run(); });
  }
}

TEST_P(OpTest, CompressAndCacheShowsAnOverflowThatAnFp8CacheWouldHide) {
  for (const int ratio : {kSparseRatio, kDenseRatio}) {
    run_case(text("ratio=", ratio), [&] {
      CompressorTrial(*this, {ratio, 8, 128, 1, DType::kFP8, ratio == kSparseRatio}).run_overflow();
    });
  }
}

}  // namespace
}  // namespace shunter::test
