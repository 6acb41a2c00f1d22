cmake_minimum_required(VERSION 3.25)
project(Client LANGUAGES CXX)

find_package(EncodingOps REQUIRED)
add_executable(client client.cpp)
target_link_libraries(client PRIVATE EncodingOps::encoding_ops)
