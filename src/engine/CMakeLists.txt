find_package(OpenSSL REQUIRED COMPONENTS Crypto)

shunter_layer(engine
  SOURCES
    cluster.cpp crew.cpp ending.cpp engine.cpp mailbox.cpp memory_plan.cpp options.cpp page_pool.cpp rank.cpp
    replicas.cpp reports.cpp request_check.cpp scheduler.cpp scheduler_handoffs.cpp seat.cpp step_buffers.cpp
    step_order.cpp step_runner.cpp worker.cpp
    handoff/desk.cpp handoff/messages.cpp handoff/notes.cpp handoff/order.cpp handoff/patrol.cpp
    handoff/receiver.cpp handoff/resharding.cpp handoff/sender.cpp
    nodes/handshake.cpp nodes/link.cpp nodes/lobby.cpp nodes/muster.cpp nodes/nodes.cpp nodes/rendezvous.cpp
    nodes/socket_peer.cpp
  USES shunter_model OpenSSL::Crypto)
add_library(shunter::engine ALIAS shunter_engine)
