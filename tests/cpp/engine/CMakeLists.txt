shunter_test(engine USES shunter_engine)
target_include_directories(engine_test PRIVATE ..)
target_compile_options(engine_test PRIVATE -O0) # The library does the work.

# A sanitized library links only into a sanitized program.
if(NOT SHUNTER_SANITIZE)
  add_test(NAME installed_package COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp -DCOMPILER=${CMAKE_CXX_COMPILER}
    -DGENERATOR=${CMAKE_GENERATOR} -DCUDA_ROOT=${CUDAToolkit_BIN_DIR}/..
    -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed_package -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()
