find_package(nlohmann_json 3.10 REQUIRED)

shunter_layer(comm USES shunter_transfer)
target_link_libraries(shunter_comm PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_source_files_properties(cpu/cpu_backend.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
