# Builds with the library, or on its own against an installed one.
cmake_minimum_required(VERSION 3.25)
project(EncodingOpsExamples LANGUAGES CXX)

if(NOT TARGET EncodingOps::encoding_ops)
  find_package(EncodingOps REQUIRED)
endif()

add_executable(classify_textures classify_textures.cpp)
target_link_libraries(classify_textures PRIVATE EncodingOps::encoding_ops)
