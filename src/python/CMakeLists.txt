find_package(nanobind CONFIG REQUIRED)

shunter_find_sources(sources)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE shunter_bench shunter_comm shunter_engine)
install(TARGETS _core LIBRARY DESTINATION shunter COMPONENT python EXCLUDE_FROM_ALL)
