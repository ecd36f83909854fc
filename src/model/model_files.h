#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/digests.h"
#include "checkpoint/storage.h"

namespace shunter {

/// The safetensors files of one folder.
struct WeightFiles {
  WeightFiles(const std::filesystem::path& folder, bool hashed, Seconds timeout)
      : tensors(folder, timeout), digests(hashed ? std::make_unique<Digests>(tensors) : nullptr) {}

  TensorFiles tensors;
  std::unique_ptr<Digests> digests;  // Null unless the weights are hashed as they load.
};

/// The files that a model is read from. The ranks of a process share them, so all read the same version.
struct ModelFiles {
  /// Reads the configs, and opens no weights. `overrides` is as for `read_config`.
  ModelFiles(const std::filesystem::path& folder, std::string_view overrides);
  /// Opens a separate MTP layer.
  void open_draft(const std::filesystem::path& folder, bool hashed, Seconds timeout);

  /// The weights files of the model and of the MTP layer, where they are open.
  [[nodiscard]] std::vector<const WeightFiles*> all_weights() const;
  /// A checksum of config.json and hf_quant_config.json, whatever their spacing and the order of their keys.
  [[nodiscard]] size_t config_checksum() const;
  /// One warning for each config with keys that are neither applied nor harmless. Build the decoder first.
  [[nodiscard]] std::vector<std::string> unknown_key_warnings() const;
  /// Throws InvalidInput, naming the file, if one has changed since it was opened.
  void require_unchanged() const;

  Json config;
  Storage storage;
  std::unique_ptr<WeightFiles> weights;        // Null if the weights are random.
  std::unique_ptr<WeightFiles> draft_weights;  // Null unless the MTP layer has a folder of its own.
  std::optional<Json> draft_config;            // That folder need not have one.
  Storage draft_storage;
};

}  // namespace shunter
