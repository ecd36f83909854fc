// GEMMs whose sizes lie on the edges of Hopper's prefill kernel: its slabs, its bands and its runs of scales.

#include <algorithm>
#include <numeric>

#include "support/microscaled.h"
#include "support/operands.h"
#include "support/reference.h"

namespace shunter::test {
namespace {

struct TileCase {
  DType dtype;
  std::vector<int32_t> rows;  // Those of each expert. A dense GEMM has one entry.
  int64_t n;
  int64_t k;
  bool gated = false;
};

/// Each group is followed by a row that belongs to none.
std::vector<ExpertGroup> spaced_groups(const std::vector<int32_t>& counts) {
  std::vector<ExpertGroup> groups;
  int32_t first_row = 0;
  for (const int32_t count : counts) {
    groups.push_back({static_cast<int32_t>(groups.size()), first_row, count});
    first_row += count + 1;
  }
  return groups;
}

/// As in a MoE block, a gated GEMM of experts gathers its rows and another scatters them.
void run_tile_case(OpTest& test, const TileCase& c) {
  const int64_t experts = std::ssize(c.rows);
  const std::vector<ExpertGroup> groups = spaced_groups(c.rows);
  const int32_t rows = groups.back().first_row + groups.back().row_count;
  std::vector<int32_t> from(rows);
  std::iota(from.begin(), from.end(), 0);
  std::vector<int32_t> to = from;
  if (experts > 1) (c.gated ? from : to) = test.random().permutation(rows);

  const auto random_weight = [&] {
    return random_operand(test, c.dtype, {experts, c.n, c.k}, kScaleBlock,
                          1 / std::sqrt(static_cast<float>(c.k)));
  };
  const Operand input =
      random_operand(test, c.dtype == DType::kFP8 ? c.dtype : OpTest::act(), {1, rows, c.k}, 1, 1);
  const Operand weight = random_weight();
  const Operand up = c.gated ? random_weight() : Operand{};
  Gemm op{.input = only_expert(input.matrix), .weight = weight.matrix, .up = up.matrix};
  if (experts == 1) {
    op.weight = only_expert(weight.matrix);
    op.up = only_expert(up.matrix);
  } else {
    op.grouping.groups = test.upload(groups);
    (c.gated ? op.grouping.input_rows : op.grouping.output_rows) = test.upload(c.gated ? from : to);
  }
  // The second launch starts while the first runs, and needs the tile counter back at zero.
  const std::array outs{test.poisoned(OpTest::act(), {rows, c.n}), test.poisoned(OpTest::act(), {rows, c.n})};
  for (const Tensor& out : outs) {
    op.out = {out};
    test.ops().gemm(op);
  }
  EXPECT_EQ(test.download<uint8_t>(outs[0]), test.download<uint8_t>(outs[1]));

  const std::vector<float> got = test.floats(outs[1]);
  const double sum_error = c.dtype == DType::kFP8 || uses_cutlass_path(test) ? 2e-2 : 2e-3;
  Check& sums = test.check("out");
  for (const auto& [expert, first_row, count] : groups) {
    for (int32_t row = first_row; row < first_row + count; ++row) {
      for (int64_t column = row % 61; column < c.n; column += 61) {
        const auto product = [&, first = (expert * c.n + column) * c.k](const Operand& matrix) {
          return dot(&input.values[from[row] * c.k], &matrix.values[first], c.k);
        };
        const double sum = product(weight);
        const double factor = c.gated ? product(up) : 1;
        const double wanted = (c.gated ? sum / (1 + std::exp(-sum)) : sum) * factor;
        const double growth = c.gated ? 0.1 + std::abs(factor) + std::abs(sum) : 1;
        sums.near(row, column, got[to[row] * c.n + column], wanted,
                  sum_error * growth + 0.6 * precision_of(OpTest::act()) * std::abs(wanted));
      }
    }
  }
  const int64_t unwritten = std::ranges::count_if(got, [](float value) { return std::isnan(value); });
  EXPECT_EQ(unwritten, (experts - 1) * c.n);
}

void run_tile_cases(OpTest& test, const std::vector<TileCase>& cases) {
  for (const TileCase& c : cases) {
    if (OpTest::on_cpu() && std::reduce(c.rows.begin(), c.rows.end()) * c.n * c.k > 50'000'000) continue;
    test.run_case(
        text(c.dtype, " E=", c.rows.size(), " rows=", c.rows[0], " N=", c.n, " K=", c.k, " gated=", c.gated),
        [&] { run_tile_case(test, c); });
  }
}

TEST_P(OpTest, GemmTilesOfEveryHeight) {
  const std::vector<int32_t> edges{1, 63, 64, 65, 0, 128, 129, 192, 193, 256, 257, 385, 577};
  run_tile_cases(*this, {{DType::kFP8, edges, 1416, 128},
                         {DType::kFP8, edges, 392, 640},
                         {DType::kFP8, edges, 136, 1024, true},
                         {DType::kBF16, edges, 264, 592},
                         {DType::kBF16, edges, 200, 64, true},
                         {DType::kFP8, {2500}, 264, 8192}});  // Its input is too large for one band.
}

// Small enough for racecheck, with SHUNTER_GEMM=sm90. Some blocks get a second tile.
TEST_P(OpTest, GemmTilesOfFewRows) {
  run_tile_cases(*this, {{DType::kFP8, {130, 3}, 136, 640, true}, {DType::kFP8, {9, 2}, 8712, 256}});
}

TEST_P(OpTest, GemmTilesOfRandomSkewedGroups) {
  std::vector<TileCase> cases;
  for (int round = 0; round < 12; ++round) {
    std::vector<int32_t> rows(random().pick<size_t>({1, 3, 40}));
    for (int32_t& count : rows) count = random().between(0, random().pick<int32_t>({0, 70, 200}));
    rows[0] = random().between(100, 1500);
    cases.push_back({random().pick<DType>({DType::kFP8, DType::kBF16}), rows,
                     int64_t{8} * random().between(1, 80), int64_t{16} * random().between(1, 80),
                     random().between(0, 1) == 1});
  }
  run_tile_cases(*this, cases);
}

}  // namespace
}  // namespace shunter::test
