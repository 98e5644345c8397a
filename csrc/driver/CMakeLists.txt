# The seam and its drivers. They do not need torch, so tests/driver builds them alone.
find_package(Threads REQUIRED)

add_library(npu_driver STATIC)
set_target_properties(npu_driver PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder ../util api host cann)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "reduce_kernel.cpp$")
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  target_sources(npu_driver PRIVATE ${sources})
endforeach()
target_include_directories(npu_driver PUBLIC ..)
target_link_libraries(npu_driver PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE nlohmann_json)

function(add_reduce_kernel name)
  add_library(reduce_${name} OBJECT host/collectives/reduce_kernel.cpp)
  target_include_directories(reduce_${name} PRIVATE ..)
  target_compile_definitions(reduce_${name} PRIVATE REDUCE_KERNEL=reduce_${name})
  # A fused multiply-add rounds differently, and every instruction set must give the same bits.
  target_compile_options(reduce_${name} PRIVATE -O3 -ffp-contract=off -fno-strict-aliasing ${ARGN})
  # Or GCC makes a memcpy of each block's load, and the block stays on the stack.
  target_compile_options(reduce_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
  target_sources(npu_driver PRIVATE $<TARGET_OBJECTS:reduce_${name}>)
endfunction()

add_reduce_kernel(default)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_reduce_kernel(avx2 -mavx2 -mf16c)
  add_reduce_kernel(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
endif()
