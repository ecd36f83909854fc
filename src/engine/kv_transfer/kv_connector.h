#pragma once

#include "device/device.h"
#include "engine/kv_transfer/resharding.h"
#include "shunter/transfer.h"
#include "transfer/hardware.h"

namespace shunter {

/// One rank's end of hand-offs: a KvSender or a KvReceiver. Each has a TransferEngine of its own, so that
/// pages never queue ahead of the tokens that go to experts.
class KvConnector {
 public:
  struct Setup {
    CacheMap cache;
    transfer::Options transfer;
    transfer::Hardware hardware;
    std::vector<std::string> model_settings;
    ConnectorListener listener;
  };

  virtual ~KvConnector() = default;

  /// Any thread may call it. It may report before it returns.
  virtual void execute(const ConnectorCommand& command) = 0;
  /// As in EngineInfo.
  [[nodiscard]] virtual std::vector<std::string> settings() const = 0;

  // The model runner calls these two on the rank's thread. A connector that saves no cache ignores them.
  /// Precedes each step that is not a CUDA graph. Unless the result is empty, the model calls it with each
  /// layer's number, after queuing on `stream` the work that writes that layer's part of `kv_chunks`.
  virtual std::function<void(int64_t layer)> begin_step(const std::vector<KvChunk>& /*kv_chunks*/,
                                                        Stream& /*stream*/) {
    return nullptr;
  }
  /// Follows the oldest step's end. `finite` tells whether a chunk of that step was free of NaNs.
  virtual void end_step(const std::function<bool(size_t kv_chunk)>& /*finite*/) {}

 protected:
  static std::vector<std::string> settings_of(const Setup& setup, const transfer::TransferEngine& engine) {
    std::vector<std::string> settings{kHandoffProtocol, "transport " + engine.provider()};
    settings.insert(settings.end(), setup.model_settings.begin(), setup.model_settings.end());
    return settings;
  }
};

}  // namespace shunter
