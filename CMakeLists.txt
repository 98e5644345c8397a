cmake_minimum_required(VERSION 3.25)
project(torch_npu LANGUAGES CXX)
include(cmake/compiler.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/json.cmake)
include(cmake/torch.cmake)

add_subdirectory(csrc/driver)

# Torch's headers cost seconds for each file even when precompiled, so the files that match the
# patterns compile as one. A larger unit makes each edit in it slower to build.
function(add_unit target name)
  list(TRANSFORM ARGN PREPEND csrc/)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# All that shares the precompiled header must agree on this.
add_compile_options(-fno-semantic-interposition)

# The cann driver's operators come from two tables. Only files that differ are written again.
set(generated ${PROJECT_BINARY_DIR}/generated)
file(GLOB tables CONFIGURE_DEPENDS csrc/ops/cann/*/*.yaml tools/codegen/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tables})
execute_process(COMMAND ${Python_EXECUTABLE} -B -m codegen sources ${generated}
                WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tools COMMAND_ERROR_IS_FATAL ANY)

add_library(hot_path OBJECT)
target_include_directories(hot_path PUBLIC ${generated})
add_unit(hot_path backend distributed/backend/*.cpp)
add_unit(hot_path cann_ops ops/cann/*.cpp)
add_unit(hot_path host_ops ops/host/*.cpp)
add_unit(hot_path common_ops ops/common/*.cpp profiler/*.cpp)
add_unit(hot_path memory core/memory/*.cpp)
add_unit(hot_path check core/check/*.cpp)
add_unit(hot_path runtime core/*.cpp core/graph/*.cpp core/runtime/*.cpp distributed/progress/*.cpp)
target_link_libraries(hot_path PUBLIC npu_driver torch_cpp nlohmann_json)
target_precompile_headers(hot_path PRIVATE csrc/pch.h)

# Everything but the bindings, so that a C++ program can use it without Python. The sources that are
# added here run rarely or spend their time in ATen, and -O1 saves a third of their compile time.
add_library(torch_npu SHARED csrc/profiler/kineto/plugin.cpp ${generated}/ops/cann/table.cpp)
foreach(initials a-d e-l m-z)
  add_unit(torch_npu kernels_${initials} ops/cann/kernels/[${initials}]*.cpp)
endforeach()
add_unit(torch_npu setup *.cpp api/*.cpp distributed/bootstrap/*.cpp distributed/watchdog/*.cpp)
target_compile_options(torch_npu PRIVATE -O1)
target_include_directories(torch_npu SYSTEM PRIVATE ${torch_folder}/include/kineto)
target_link_libraries(torch_npu PRIVATE hot_path)
target_precompile_headers(torch_npu REUSE_FROM hot_path)
set_target_properties(torch_npu PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")

python_add_library(_C MODULE WITH_SOABI)
add_unit(_C bindings python/*.cpp)
add_unit(_C distributed_bindings python/distributed/*.cpp)
target_compile_options(_C PRIVATE -O1)
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE torch_npu torch_cpp torch_python)
target_precompile_headers(_C REUSE_FROM hot_path)
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden
                      INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")

install(TARGETS torch_npu LIBRARY DESTINATION torch_npu/lib)
install(TARGETS _C LIBRARY DESTINATION torch_npu)
install(FILES ${generated}/_cases.py DESTINATION torch_npu/health/selftest)
install(DIRECTORY csrc/api/torch_npu DESTINATION torch_npu/include)
install(FILES cmake/TorchNpuConfig.cmake DESTINATION torch_npu/share/cmake/TorchNpu)
