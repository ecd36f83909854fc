#pragma once

#include <array>
#include <map>
#include <memory>

#include "model/model.h"
#include "shunter/all_reduce.h"
#include "shunter/exchange.h"

namespace shunter {

/// The other ranks of a model, reached through an all-reduce and through expert exchanges.
///
/// An exchange has one mode and one payload, so there is one for each kind of step that can occur: bulk or
/// not, and in each format. It carries one batch at a time, so a second micro-batch has its own.
class GroupCollectives final : public Collectives {
 public:
  struct Options {
    int decode_tokens = 0;  // The most that a replica has in a step that is not bulk.
    int prefill_tokens = 0;
    int micro_batch_tokens = 0;  // The most that it has in a micro-batch. 0 if there are none.
    Seconds timeout;
    int64_t* wait_counter = nullptr;  // As in comm::ExchangeOptions.
  };

  /// All ranks construct it together.
  GroupCollectives(const comm::Group& group, const ModelPlan& model, const Ops& ops, Stream& stream,
                   const Options& options);

  [[nodiscard]] Tensor place_for_partial(const Tensor& spare) const override;
  void sum_add_norm(const AddRmsNorm& op) override;
  void dispatch_send(const DpMetadata& dp_metadata, const DispatchBuffer& buffer) override;
  Tensor dispatch_receive(const DpMetadata& dp_metadata, const ExpertInput& input) override;
  void combine_send(const DpMetadata& dp_metadata) override;
  void combine_receive(const DpMetadata& dp_metadata, const Tensor& shared, const Tensor& out) override;

  /// Throws if the work that has run so far gave up on another rank.
  void check();
  /// Of device memory.
  [[nodiscard]] int64_t bytes() const;

 private:
  struct Kind {
    bool prefill_mode;
    Format format;
    int half;

    bool operator<(const Kind& other) const {
      return std::tie(prefill_mode, format, half) < std::tie(other.prefill_mode, other.format, other.half);
    }
  };

  comm::StreamHandle stream_;
  DType activations_;
  std::optional<comm::AllReduce> all_reduce_;
  std::map<Kind, comm::Exchange> exchanges_;
  std::array<comm::Exchange*, 2> current_{};  // By micro-batch.
};

}  // namespace shunter
