shunter_test(transfer USES shunter_transfer)
target_compile_options(transfer_test PRIVATE -O0) # The library does the work, and this compiles in a third of the time.
set_tests_properties(transfer PROPERTIES TIMEOUT 600)
