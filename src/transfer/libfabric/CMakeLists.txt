# Only the headers: the library is loaded at run time.
find_path(SHUNTER_LIBFABRIC_HEADERS rdma/fabric.h REQUIRED)
target_include_directories(shunter_transfer SYSTEM PUBLIC $<BUILD_INTERFACE:${SHUNTER_LIBFABRIC_HEADERS}>)
target_sources(shunter_transfer PRIVATE domain.cpp endpoint.cpp libfabric_provider.cpp library.cpp shm_endpoint.cpp shm_locks.cpp)
