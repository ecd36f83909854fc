target_sources(shunter_transfer PRIVATE local_provider.cpp port.cpp)
