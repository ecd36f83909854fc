# Only the headers: both libraries are loaded at run time.
find_path(SHUNTER_LIBFABRIC_HEADERS rdma/fabric.h REQUIRED)
find_path(SHUNTER_VERBS_INCLUDE infiniband/verbs.h REQUIRED)

shunter_layer(transfer USES shunter_device ${CMAKE_DL_LIBS})
target_include_directories(shunter_transfer SYSTEM
  PUBLIC $<BUILD_INTERFACE:${SHUNTER_LIBFABRIC_HEADERS}> PRIVATE ${SHUNTER_VERBS_INCLUDE})
