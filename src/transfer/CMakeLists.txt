shunter_layer(transfer SOURCES hardware.cpp USES shunter_device ${CMAKE_DL_LIBS})
add_subdirectory(cuda)
add_subdirectory(topology)
add_subdirectory(verbs)
