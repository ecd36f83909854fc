find_package(hwy REQUIRED)
shunter_test(ops USES shunter_ops hwy::hwy SOURCES
  backend.cpp check.cpp attend_test.cpp delta_test.cpp device_test.cpp drafts_test.cpp few_rows_test.cpp
  host_test.cpp microscaled.cpp project_test.cpp rotary_test.cpp route_test.cpp rows_test.cpp sample_test.cpp)
if(SHUNTER_CUDA AND 100 IN_LIST SHUNTER_CUDA_ARCHITECTURES)
  target_sources(ops_test PRIVATE sm100_test.cu)
  target_include_directories(ops_test SYSTEM PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${PROJECT_BINARY_DIR}/cutlass>)
endif()
