shunter_layer(transfer
  SOURCES core.cpp core_operations.cpp counters.cpp hardware.cpp listeners.cpp messenger.cpp pacer.cpp peers.cpp
          posting.cpp regions.cpp staging.cpp submissions.cpp transfer.cpp wire.cpp writer.cpp
  USES shunter_device ${CMAKE_DL_LIBS})
add_subdirectory(libfabric)
add_subdirectory(local)
add_subdirectory(cuda)
add_subdirectory(topology)
add_subdirectory(verbs)
