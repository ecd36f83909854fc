// Two ranks, here threads on the CPU, send tokens to each other's experts and sum what comes back.

#include <shunter/exchange.h>

#include <array>
#include <future>
#include <iostream>

namespace {

namespace comm = shunter::comm;

constexpr int kRanks = 2;
constexpr int kLocalExperts = 2;
constexpr int kHidden = 16;
using Row = std::array<float, kHidden>;

/// Returns the output for this rank's one token.
float run_rank(int rank, const comm::AllGather& all_gather) {
  const comm::Group group({.rank = rank, .ranks = kRanks, .all_gather = all_gather});
  comm::Exchange exchange(
      group,
      {.hidden = kHidden, .experts = kRanks * kLocalExperts, .top_k = 2, .max_tokens = 1, .float32 = true});

  alignas(16) Row token{};
  token.fill(10 * (rank + 1));
  const std::array<int32_t, 2> experts{rank, 3};
  const std::array weights{0.5F, 0.25F};
  exchange.dispatch_send(
      {.count = 1, .values = &token, .experts = experts.data(), .weights = weights.data()});

  std::vector<Row> rows(exchange.max_rows());
  std::array<int32_t, kLocalExperts> counts{};
  std::array<int32_t, kLocalExperts> starts{};
  exchange.dispatch_receive({.values = rows.data(),
                             .capacity = exchange.max_rows(),
                             .counts = counts.data(),
                             .starts = starts.data()});

  // Expert e multiplies by e + 1. Results that are written here are read in place.
  auto* results = static_cast<Row*>(exchange.results());
  for (int local = 0; local < kLocalExperts; ++local) {
    const int factor = rank * kLocalExperts + local + 1;
    for (int row = starts[local]; row < starts[local] + counts[local]; ++row) {
      for (int channel = 0; channel < kHidden; ++channel) results[row][channel] = factor * rows[row][channel];
    }
  }
  exchange.combine_send({.values = results});
  exchange.combine_receive({.out = &token});
  return token[0];
}

}  // namespace

int main() try {
  const std::vector<comm::AllGather> gathers = comm::gather_between_threads(kRanks);
  std::future<float> other = std::async(std::launch::async, run_rank, 1, gathers[1]);
  const float mine = run_rank(0, gathers[0]);
  std::cout << "the tokens became " << mine << " and " << other.get() << '\n';
} catch (const shunter::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
