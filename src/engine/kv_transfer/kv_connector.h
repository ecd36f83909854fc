#pragma once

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

 protected:
  static std::vector<std::string> settings_of(const Setup& setup, const transfer::TransferEngine& engine) {
    std::vector<std::string> settings{kHandoffProtocol, "transport " + engine.provider()};
    settings.insert(settings.end(), setup.model_settings.begin(), setup.model_settings.end());
    return settings;
  }
};

}  // namespace shunter
