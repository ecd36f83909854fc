#include "transfer/core/wire.h"

#include <algorithm>

#include "base/check.h"

namespace shunter::transfer {
namespace {

// These spell "SHAD", "SHDE" and "SHME".
constexpr uint32_t kAddressMagic = 0x44414853;
constexpr uint32_t kDescriptorMagic = 0x45444853;
constexpr uint32_t kMessageMagic = 0x454d4853;

Encoder begin_record(Bytes& out, uint32_t magic) {
  Encoder encoder(out);
  encoder.number(magic, 4).number(kWireVersion, 4);
  return encoder;
}

Decoder open_record(ByteView bytes, uint32_t magic, const char* what) {
  require<InvalidInput>(bytes.size() >= 16 && bytes.size() <= kWireMessageBytes, "the ", what, " has ",
                        bytes.size(), " bytes, but one has 16 to ", kWireMessageBytes);
  const ByteView content = bytes.first(bytes.size() - 8);
  Decoder decoder(content, what);
  require<InvalidInput>(decoder.number(4) == magic, "these ", bytes.size(), " bytes are no ", what);
  const uint64_t version = decoder.number(4);
  require<InvalidInput>(version == kWireVersion, "the ", what, " is of protocol version ", version,
                        ", but this engine speaks ", kWireVersion);
  require<InvalidInput>(Decoder(bytes.last(8), what).number() == checksum(content), "the ", what,
                        " is corrupt: its checksum is wrong");
  return decoder;
}

/// Replaces control characters, because names end up in error messages and logs.
std::string printable(ByteView bytes) {
  require<InvalidInput>(bytes.size() <= kMaxNameBytes, "an address holds a name of ", bytes.size(), " bytes");
  std::string name(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  std::replace_if(
      name.begin(), name.end(), [](unsigned char letter) { return letter < 0x20 || letter == 0x7f; }, '?');
  return name;
}

}  // namespace

Bytes encode(const Address& address) {
  Bytes out;
  Encoder encoder = begin_record(out, kAddressMagic);
  encoder.number(address.session).blob(std::as_bytes(std::span(address.provider)));
  encoder.blob(std::as_bytes(std::span(address.name))).number(address.revokes_writes ? 1 : 0, 1);
  for (const Bytes& endpoint : address.endpoints) encoder.blob(endpoint);
  encoder.seal();
  return out;
}

Address decode_address(ByteView bytes) {
  Decoder decoder = open_record(bytes, kAddressMagic, "engine address");
  Address address{.session = decoder.number(),
                  .provider = printable(decoder.blob()),
                  .name = printable(decoder.blob()),
                  .revokes_writes = decoder.number(1) != 0};
  while (!decoder.empty()) {
    const ByteView endpoint = decoder.blob();
    address.endpoints.emplace_back(endpoint.begin(), endpoint.end());
  }
  require<InvalidInput>(!address.endpoints.empty() && address.endpoints.size() <= kMaxNics,
                        "the engine address has ", address.endpoints.size(), " NICs");
  return address;
}

Bytes encode(const Descriptor& descriptor) {
  Bytes out;
  Encoder encoder = begin_record(out, kDescriptorMagic);
  encoder.blob(encode(descriptor.owner)).number(descriptor.region).number(descriptor.bytes);
  for (const RemoteKey& key : descriptor.keys) encoder.number(key.address).number(key.key);
  encoder.seal();
  return out;
}

Descriptor decode_descriptor(ByteView bytes) {
  Decoder decoder = open_record(bytes, kDescriptorMagic, "region descriptor");
  Descriptor descriptor{.owner = decode_address(decoder.blob()),
                        .region = decoder.number(),
                        .bytes = static_cast<int64_t>(decoder.number())};
  require<InvalidInput>(descriptor.bytes > 0, "the region descriptor has a size of ", descriptor.bytes);
  while (!decoder.empty()) descriptor.keys.push_back({.address = decoder.number(), .key = decoder.number()});
  require<InvalidInput>(
      descriptor.keys.empty() || descriptor.keys.size() == descriptor.owner.endpoints.size(),
      "the region descriptor has ", descriptor.keys.size(), " keys for ", descriptor.owner.endpoints.size(),
      " NICs");
  return descriptor;
}

void encode(const ControlMessage& message, Bytes& out) {
  Encoder encoder = begin_record(out, kMessageMagic);
  encoder.number(static_cast<uint8_t>(message.type), 1).number(message.from).number(message.to);
  encoder.number(message.generation, 4).number(message.token).number(message.copies, 1);
  encoder.number(message.accepted ? 1 : 0, 1).blob(message.body).seal();
}

ControlMessage decode_message(ByteView bytes) {
  Decoder decoder = open_record(bytes, kMessageMagic, "message");
  const ControlMessage message{.type = static_cast<MessageType>(decoder.number(1)),
                               .from = decoder.number(),
                               .to = decoder.number(),
                               .generation = static_cast<uint32_t>(decoder.number(4)),
                               .token = decoder.number(),
                               .copies = static_cast<int>(decoder.number(1)),
                               .accepted = decoder.number(1) != 0,
                               .body = decoder.blob()};
  decoder.expect_end();
  require<InvalidInput>(message.type <= MessageType::kUnpack, "the message has the unknown type ",
                        static_cast<int>(message.type));
  require<InvalidInput>(message.copies >= 1 && message.copies <= kMaxNics, "the message claims ",
                        message.copies, " copies");
  return message;
}

}  // namespace shunter::transfer
