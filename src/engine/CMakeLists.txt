find_package(OpenSSL REQUIRED COMPONENTS Crypto)

shunter_layer(engine USES shunter_model OpenSSL::Crypto)
add_library(shunter::engine ALIAS shunter_engine)
