#include "engine/kv_offload/copy_messages.h"

#include "engine/common/serialization.h"

namespace shunter {
namespace {

void visit_copy_command(auto& fields, auto& command) {
  fields(command.dp_rank, command.urgent);
  fields.each(command.jobs, [&](auto& job) {
    fields(job.id, job.is_load, job.pages, job.page_blocks, job.state_row, job.state_blocks, job.after);
  });
}

}  // namespace

Bytes encode(const CopyCommand& command) {
  Writer fields;
  visit_copy_command(fields, command);
  return fields.take();
}

CopyCommand decode_copy_command(ByteView bytes) {
  Reader fields(bytes);
  CopyCommand command;
  visit_copy_command(fields, command);
  return command;
}

}  // namespace shunter
