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
/// An exchange has one mode and one payload, so there is one for decode and one for prefill, in each format
/// that some layer's tokens travel in. It carries one batch at a time, so a second micro-batch has its own.
class GroupCollectives final : public Collectives {
 public:
  struct Options {
    // Each is the most tokens that a DP rank can have.
    int decode_tokens = 0;
    int prefill_tokens = 0;
    int micro_batch_tokens = 0;  // 0 if there are no micro-batches.
    Seconds timeout;
    int64_t* wait_counter = nullptr;  // As in comm::ExchangeOptions.
    bool multicast = true;            // As in comm::AllReduceOptions.
  };

  /// All ranks construct it together.
  GroupCollectives(const comm::Group& group, const ModelPlan& model, const Ops& ops, Stream& stream,
                   const Options& options);

  [[nodiscard]] Tensor all_reduce_buffer(const Tensor& spare) const override;
  void all_reduce_add_norm(const AddRmsNorm& op) override;
  void all_reduce(const Update& update, const Tensor& out) override;
  void dispatch_send(const DpMetadata& dp, const DispatchBuffer& buffer) override;
  Tensor dispatch_receive(const DpMetadata& dp, const ExpertInput& input) override;
  void combine_send(const DpMetadata& dp) override;
  void combine_receive(const DpMetadata& dp, const Tensor& shared, const Tensor& out) override;

  /// Throws if the work that has run so far gave up on another rank.
  void check();
  /// The device memory that the collectives hold.
  [[nodiscard]] int64_t bytes() const;

 private:
  struct Kind {
    bool prefill_mode;
    Format format;
    int micro_batch;

    bool operator<(const Kind& other) const {
      return std::tie(prefill_mode, format, micro_batch) <
             std::tie(other.prefill_mode, other.format, other.micro_batch);
    }
  };

  comm::StreamHandle stream_;
  DType activations_;
  std::optional<comm::AllReduce> all_reduce_;
  std::map<Kind, comm::Exchange> exchanges_;
  std::array<comm::Exchange*, 2> current_{};  // The one that each micro-batch is using.
};

}  // namespace shunter
