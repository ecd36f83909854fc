cmake_minimum_required(VERSION 3.25)
project(generate LANGUAGES CXX)

find_package(shunter REQUIRED)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE shunter::engine)

add_executable(transfer transfer.cpp)
target_link_libraries(transfer PRIVATE shunter::transfer)

add_executable(exchange exchange.cpp)
target_link_libraries(exchange PRIVATE shunter::comm)
