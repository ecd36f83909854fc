#pragma once

#include "bench/exchange/cases.h"
#include "bench/harness.h"
#include "bench/ranks.h"
#include "shunter/exchange.h"

namespace shunter::bench {

comm::ExchangeOptions options_of(const ExchangeCase& shape);

/// Returns random expert ids, of shape [tokens, top_k].
std::vector<int32_t> draw_routes(const ExchangeCase& shape, int rank, int batch);

/// One rank, with random tokens and random results.
struct BenchRank {
  struct Batch {
    std::vector<int32_t> routes;
    Tensor values;
    Tensor experts;
    Tensor out;
  };

  /// Queues one of the exchange's four calls, which are numbered from 0 in their order.
  void queue_call(int call, int batch);
  void queue_step(int batch);
  /// Waits for the stream, and throws what the exchange found.
  void settle();

  std::unique_ptr<Harness> harness;
  std::vector<Batch> batches;
  Tensor weights;
  Tensor rows;
  Tensor scales;
  Tensor results;
  std::optional<comm::Group> group;
  std::unique_ptr<comm::Exchange> exchange;
};

class Cluster {
 public:
  struct Placement {
    int gpu_ranks = 0;  ///< How many of the first ranks are on the GPU. The rest are on the CPU.
    bool share_sms = true;
    bool wire_on_gpu = false;
    int batches = 1;
    int timeline_steps = 0;
  };

  Cluster(const ExchangeCase& shape, const Placement& placement);
  ~Cluster();
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  BenchRank& operator[](int rank) { return ranks_[rank]; }
  void each(const std::function<void(BenchRank&)>& body);

  /// After a step with batch 0: checks a sample of every rank's tokens on their way out and back. Returns the
  /// error of combine's output.
  double check();

 private:
  void set_up(int rank, const Placement& placement, const comm::AllGather& all_gather, int64_t rows);
  /// Returns the row that each of batch 0's choices must have gone to: [rank][token * top_k + choice].
  [[nodiscard]] std::vector<std::vector<int32_t>> expected_rows() const;

  ExchangeCase shape_;
  int local_experts_ = 0;
  std::vector<BenchRank> ranks_;
};

}  // namespace shunter::bench
