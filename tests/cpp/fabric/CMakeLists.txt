shunter_test(fabric SOURCES topology_test.cpp verbs_test.cpp USES shunter_transfer)

if(SHUNTER_CUDA)
  shunter_test(transfer_gpu SOURCES gpu_kernels.cu gpu_test.cpp USES shunter_transfer)
  set_tests_properties(transfer_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED +. 0 tests")
endif()
