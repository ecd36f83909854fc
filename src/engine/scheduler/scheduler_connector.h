#pragma once

#include <unordered_map>
#include <utility>

#include "engine/kv_transfer/transfer_command.h"
#include "engine/scheduler/sequence.h"

namespace shunter {

/// The scheduler's half of the KV connector, through which all cache enters or leaves the engine. It turns
/// requests into commands for the ranks' KvConnectors, and knows the sequence of each open transfer.
class SchedulerConnector {
 public:
  /// Opens a transfer into `sequence`'s cache. `into` names the slot and the pages to fill.
  void start_load(Sequence& sequence, Reservation into);
  /// Opens a transfer of what `sequence`'s steps will compute.
  void start_save(Sequence& sequence, Reservation into);
  /// Asks the ranks to stop `sequence`'s transfer, if it has one. The transfer stays open until it is
  /// finished. A `failure` that is not empty tells the engine's caller why the request has ended.
  void abort(const Sequence& sequence, std::string failure = "");
  /// Closes a transfer, and returns its sequence. Returns null if it is closed already.
  Sequence* close(TransferId transfer_id);

  std::vector<TransferCommand> take_commands() { return std::exchange(commands_, {}); }

 private:
  TransferCommand& open(Sequence& sequence, Reservation into);

  TransferId last_id_ = 0;
  std::unordered_map<TransferId, Sequence*> open_;
  std::vector<TransferCommand> commands_;
};

}  // namespace shunter
