find_package(nlohmann_json 3.10 REQUIRED)

shunter_layer(comm
  SOURCES blame.cpp cpu/cpu_backend.cpp cpu/cpu_reduce.cpp descriptor_post.cpp exchange.cpp exchange_core.cpp
          group.cpp group_state.cpp node_memory.cpp nodes.cpp protocol/geometry.cpp protocol/plan.cpp proxy.cpp
          reduce/all_reduce.cpp reduce/multicast_setup.cpp thread_gather.cpp timeline.cpp
  USES shunter_transfer)
target_link_libraries(shunter_comm PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_source_files_properties(cpu/cpu_backend.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
if(SHUNTER_CUDA)
  target_sources(shunter_comm PRIVATE cuda/cuda_backend.cpp cuda/kernels.cu cuda/reduce.cu)
else()
  target_sources(shunter_comm PRIVATE cuda/without_cuda.cpp)
endif()
