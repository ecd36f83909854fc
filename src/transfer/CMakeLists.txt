shunter_layer(transfer SOURCES hardware.cpp USES shunter_device ${CMAKE_DL_LIBS})
