shunter_test(engine
  SOURCES
    checkpoint_test.cpp config_test.cpp courier_test.cpp device_choice_test.cpp engine_test.cpp families_test.cpp
    fixtures.cpp handoff_failure_test.cpp handoff_test.cpp nodes_test.cpp options_test.cpp page_pool_test.cpp
    ranks_test.cpp rendezvous_test.cpp replicas_test.cpp resharding_test.cpp scheduler_test.cpp worker_test.cpp
  USES shunter_engine)
# These only drive the library, and compile faster unoptimised.
set_source_files_properties(
  courier_test.cpp device_choice_test.cpp families_test.cpp handoff_failure_test.cpp handoff_test.cpp nodes_test.cpp
  ranks_test.cpp rendezvous_test.cpp resharding_test.cpp
  PROPERTIES COMPILE_OPTIONS -O0)

# A sanitized library links only into a sanitized program.
if(NOT SHUNTER_SANITIZE)
  add_test(NAME installed_package COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp -DCOMPILER=${CMAKE_CXX_COMPILER}
    -DGENERATOR=${CMAKE_GENERATOR} -DCUDA_ROOT=${CUDAToolkit_BIN_DIR}/..
    -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed_package -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()
