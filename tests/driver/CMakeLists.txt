# The driver contract, without torch, so it also runs under sanitizers and emulators.
cmake_minimum_required(VERSION 3.25)
project(torch_npu_driver_tests LANGUAGES CXX)
include(../../cmake/compiler.cmake)
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
find_package(Python REQUIRED COMPONENTS Interpreter)
include(../../cmake/json.cmake)

add_subdirectory(../../csrc/driver driver)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(driver_tests ${sources})
target_link_libraries(driver_tests PRIVATE npu_driver)
set_target_properties(driver_tests PROPERTIES UNITY_BUILD ON)
