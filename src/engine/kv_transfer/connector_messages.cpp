#include "engine/kv_transfer/connector_messages.h"

#include "engine/common/serialization.h"

namespace shunter {
namespace {

void visit_command(auto& fields, auto& command) {
  fields(command.dp_rank, command.transfer_id, command.abort);
  visit_reservation(fields, command.reservation);
}

void visit_output(auto& fields, auto& output) {
  fields(output.rank, output.transfer_id, output.finished, output.failure, output.address, output.layouts,
         output.timeline.layers, output.timeline.prefilled, output.timeline.confirmed, output.cached_tokens,
         output.has_snapshot);
  fields.each(output.settings, [&](auto& setting) { fields(setting); });
}

}  // namespace

Bytes encode(const ConnectorCommand& command) {
  Writer fields;
  visit_command(fields, command);
  return fields.take();
}

Bytes encode(const ConnectorOutput& output) {
  Writer fields;
  visit_output(fields, output);
  return fields.take();
}

ConnectorCommand decode_connector_command(ByteView bytes) {
  Reader fields(bytes);
  ConnectorCommand command;
  visit_command(fields, command);
  return command;
}

ConnectorOutput decode_connector_output(ByteView bytes) {
  Reader fields(bytes);
  ConnectorOutput output;
  visit_output(fields, output);
  return output;
}

}  // namespace shunter
