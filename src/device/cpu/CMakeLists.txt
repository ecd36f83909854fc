target_sources(shunter_device PRIVATE cpu_device.cpp host_limits.cpp host_sharing.cpp thread_pool.cpp)
