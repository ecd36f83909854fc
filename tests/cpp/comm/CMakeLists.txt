shunter_test(comm USES shunter_comm)
# The reference must round each product. The rest only drives the library, and compiles faster unoptimised.
set_source_files_properties(workload.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(all_reduce_test.cpp cluster.cpp exchange_test.cpp failure_test.cpp group_test.cpp
  lost_rank_test.cpp multicast_test.cpp process_test.cpp replay_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_tests_properties(comm PROPERTIES TIMEOUT 1800)

if(SHUNTER_CUDA)
  add_test(NAME multicast_ptx COMMAND ${CMAKE_COMMAND} -DNVCC=${CMAKE_CUDA_COMPILER} -DROOT=${PROJECT_SOURCE_DIR}
    -DOUT=${CMAKE_CURRENT_BINARY_DIR}/reduce.ptx -P ${CMAKE_CURRENT_SOURCE_DIR}/multicast_ptx.cmake)
endif()
