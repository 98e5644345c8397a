cmake_minimum_required(VERSION 3.25)
project(torch_npu LANGUAGES CXX)
include(cmake/compiler.cmake)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/json.cmake)
include(cmake/torch.cmake)

add_subdirectory(csrc/driver)

# Everything but the bindings, so that a C++ program can use it without Python.
add_library(torch_npu SHARED csrc/install.cpp csrc/api/api.cpp)
# Torch's headers cost seconds per file even when precompiled, so each folder compiles as one file.
set_target_properties(torch_npu PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder core core/runtime core/memory core/graph profiler ops/common ops/host ops/cann
               distributed/progress distributed/bootstrap distributed/watchdog distributed/backend)
  file(GLOB sources CONFIGURE_DEPENDS csrc/${folder}/*.cpp)
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  target_sources(torch_npu PRIVATE ${sources})
endforeach()
set_source_files_properties(csrc/profiler/kineto.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_OPTIONS "-isystem;${torch_folder}/include/kineto")
target_link_libraries(torch_npu PRIVATE npu_driver nlohmann_json torch_cpp)
target_precompile_headers(torch_npu PRIVATE csrc/pch.h)
target_compile_options(torch_npu PRIVATE -fno-semantic-interposition)
set_target_properties(torch_npu PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
python_add_library(_C MODULE WITH_SOABI ${binding_sources})
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE torch_npu torch_cpp torch_python)
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden
                      INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
target_compile_options(_C PRIVATE -O1)

install(TARGETS torch_npu LIBRARY DESTINATION torch_npu/lib)
install(TARGETS _C LIBRARY DESTINATION torch_npu)
install(DIRECTORY csrc/api/torch_npu DESTINATION torch_npu/include)
install(FILES cmake/TorchNpuConfig.cmake DESTINATION torch_npu/share/cmake/TorchNpu)
