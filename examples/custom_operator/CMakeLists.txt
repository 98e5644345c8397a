cmake_minimum_required(VERSION 3.25)
project(soft_gate LANGUAGES CXX)
find_package(TorchNpu REQUIRED)

add_library(soft_gate MODULE soft_gate.cpp)
target_link_libraries(soft_gate PRIVATE TorchNpu::torch_npu)
