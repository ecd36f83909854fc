shunter_test(comm
  SOURCES cluster.cpp exchange_test.cpp failure_test.cpp group_test.cpp process_test.cpp rank.cpp
    replay_test.cpp workload.cpp
  USES shunter_comm)
# The reference must round each product. The rest only drives the library, and compiles faster unoptimised.
set_source_files_properties(workload.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(cluster.cpp exchange_test.cpp failure_test.cpp group_test.cpp process_test.cpp
  replay_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_tests_properties(comm PROPERTIES TIMEOUT 1800)
