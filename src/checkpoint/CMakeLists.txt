find_package(nlohmann_json 3.10 REQUIRED)
# Only its header is used.
find_path(SHUNTER_XXHASH xxhash.h REQUIRED DOC "xxHash 0.8's include folder")

shunter_layer(checkpoint USES shunter_base)
target_include_directories(shunter_checkpoint SYSTEM PRIVATE ${SHUNTER_XXHASH})
target_link_libraries(shunter_checkpoint PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
