# Only the header: the library is loaded at run time.
find_path(SHUNTER_VERBS_INCLUDE infiniband/verbs.h REQUIRED)
target_include_directories(shunter_transfer SYSTEM PRIVATE ${SHUNTER_VERBS_INCLUDE})
target_sources(shunter_transfer PRIVATE endpoint.cpp greeter.cpp library.cpp links.cpp port.cpp queue_pair.cpp)
