find_package(nlohmann_json 3.10 REQUIRED)

shunter_layer(comm USES shunter_transfer)
target_link_libraries(shunter_comm PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
# The CPU must round each product before adding it, to give the same bits as the GPU.
target_compile_options(shunter_comm PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
