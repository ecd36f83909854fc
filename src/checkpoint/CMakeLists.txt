find_package(nlohmann_json 3.10 REQUIRED)
# Only its header is used.
find_path(SHUNTER_XXHASH xxhash.h REQUIRED DOC "xxHash 0.8's include folder")

shunter_layer(checkpoint
  SOURCES
    checkpoint.cpp config.cpp config_keys.cpp digests.cpp input_file.cpp json.cpp rope.cpp safetensors.cpp
    storage.cpp stored_weight.cpp tensor_files.cpp
  USES shunter_base)
target_include_directories(shunter_checkpoint SYSTEM PRIVATE ${SHUNTER_XXHASH})
target_link_libraries(shunter_checkpoint PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
