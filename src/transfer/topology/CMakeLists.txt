target_sources(shunter_transfer PRIVATE topology.cpp)
