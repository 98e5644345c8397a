cmake_minimum_required(VERSION 3.25)
project(all_reduce LANGUAGES CXX)
find_package(TorchNpu REQUIRED)

add_executable(all_reduce all_reduce.cpp)
target_link_libraries(all_reduce PRIVATE TorchNpu::torch_npu)
