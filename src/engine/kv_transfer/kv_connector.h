#pragma once

#include "device/device.h"
#include "engine/kv_transfer/resharding.h"
#include "shunter/transfer.h"
#include "transfer/hardware.h"

namespace shunter {

/// One rank's end of KV transfers: a KvSender or a KvReceiver. Each has its own TransferEngine, so that pages
/// never queue ahead of the tokens of the MoE dispatch and combine.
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

  /// Opens or aborts a transfer. Thread-safe. It may call the listener before it returns.
  virtual void execute(const ConnectorCommand& command) = 0;
  /// The settings that a prefiller and a decoder must share, as in EngineInfo::handoff_settings.
  [[nodiscard]] virtual std::vector<std::string> settings() const = 0;

  // The model runner calls these two on the rank's thread. A connector that saves no cache ignores them.
  /// Called before each step that does not replay a CUDA graph. If it returns a function, the model calls
  /// that with each layer's index, after queuing on `stream` the work that writes the layer's part of
  /// `kv_chunks`.
  virtual std::function<void(int64_t layer)> begin_step(const std::vector<KvChunk>& /*kv_chunks*/,
                                                        Stream& /*stream*/) {
    return nullptr;
  }
  /// Called when the oldest step in flight has ended. `finite(i)` says whether the activations of that step's
  /// chunk i were finite.
  virtual void end_step(const std::function<bool(size_t kv_chunk)>& /*finite*/) {}

 protected:
  static std::vector<std::string> settings_of(const Setup& setup, const transfer::TransferEngine& engine) {
    std::vector<std::string> settings{kHandoffProtocol, "transport " + engine.provider()};
    settings.insert(settings.end(), setup.model_settings.begin(), setup.model_settings.end());
    return settings;
  }
};

}  // namespace shunter
