find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_path(SHUNTER_XXHASH xxhash.h REQUIRED DOC "xxHash 0.8's include folder")

shunter_layer(engine USES shunter_model OpenSSL::Crypto)
target_include_directories(shunter_engine SYSTEM PRIVATE ${SHUNTER_XXHASH})
add_library(shunter::engine ALIAS shunter_engine)
