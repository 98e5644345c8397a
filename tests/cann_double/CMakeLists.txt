cmake_minimum_required(VERSION 3.24)
project(cann_double CXX)
include(../../cmake/compiler.cmake)

option(CANN_DOUBLE_MEANINGS "Build the kernels that need torch" ON)

set(release 9.1.0)
set(packages runtime hccl hcomm opbase ops_math ops_nn ops_transformer)

set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN" "$ORIGIN/../../cann/lib64")
find_package(Threads REQUIRED)
find_package(Python REQUIRED)
include_directories(.)
list(JOIN packages " " package_words)
add_compile_definitions(CANN_DOUBLE_RELEASE="${release}" CANN_DOUBLE_PACKAGES="${package_words}")
add_compile_options(-fwrapv -fvisibility-inlines-hidden)
# Stream threads run code of these libraries until the process ends.
add_link_options(LINKER:-z,nodelete LINKER:--no-undefined)

# Each part is one translation unit, and only loops over elements and the path of every launch are
# optimised: both keep the build short.
function(part name level)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name} PRIVATE ${level})
endfunction()

set(families math nn transformer cv)
set(root ${PROJECT_SOURCE_DIR}/../..)
file(GLOB tables CONFIGURE_DEPENDS ${root}/csrc/ops/cann/vendor_functions/*.yaml
     ${root}/tests/vendor/functions/*.yaml)
set(generated generated/meanings.cpp)
foreach(family ${families})
  list(APPEND generated generated/${family}.cpp generated/recent_${family}.cpp)
endforeach()
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=${root} ${Python_EXECUTABLE}
          ${PROJECT_SOURCE_DIR}/generate.py generated ${families}
  DEPENDS generate.py ${root}/tools/codegen/vendor_functions.py ${tables})
add_custom_target(generate DEPENDS ${generated})
foreach(family ${families})
  foreach(name ${family} recent_${family})
    part(${name} -O0 generated/${name}.cpp)
    add_dependencies(${name} generate)
  endforeach()
endforeach()
list(TRANSFORM families PREPEND recent_ OUTPUT_VARIABLE recent)

part(core -O1 core/call.cpp core/device.cpp core/memory.cpp aclnn/limits.cpp aclnn/log.cpp
     aclnn/operator.cpp aclnn/row.cpp)
part(numbers -O2 core/numbers.cpp aclnn/map.cpp aclnn/view.cpp)
part(runtime -O0 acl/device.cpp acl/event.cpp acl/ipc.cpp acl/memory.cpp acl/recovery.cpp
     acl/stream.cpp acl/value.cpp)
part(dump -O0 acl/dump.cpp)
part(link_only -O0 acl/link_only.cpp)
part(stress -O0 acl/stress.cpp)
part(collectives -O0 hccl/communicator.cpp hccl/data.cpp hccl/mesh.cpp hccl/setup.cpp)
part(objects -O1 aclnn/objects.cpp)
part(math_kernels -O1 ops/copies.cpp ops/elementwise.cpp ops/random.cpp ops/reductions.cpp)
part(nn_kernels -O1 ops/activations.cpp ops/indexing.cpp ops/matmul.cpp ops/norms.cpp
     ops/training.cpp)
part(transformer_kernels -O1 ops/attention.cpp ops/rotary.cpp)

# The state and the kernels that the libraries share. It exports none of the vendor's names, so each
# of those is found only in the library that has it on a real machine.
add_library(cann_double SHARED)
target_link_libraries(cann_double PRIVATE core numbers math_kernels nn_kernels transformer_kernels
                                          Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(cann_double PROPERTIES LIBRARY_OUTPUT_DIRECTORY cann/lib64)

# The first kernel that needs it loads it. A torch that the process has already serves, by its
# soname.
if(CANN_DOUBLE_MEANINGS)
  include(../../cmake/torch.cmake)
  set_target_properties(torch_cpp PROPERTIES INTERFACE_COMPILE_DEFINITIONS "")
  part(meanings -O0 meanings/evaluate.cpp generated/meanings.cpp)
  add_dependencies(meanings generate)
  target_link_libraries(meanings PUBLIC torch_cpp)
  add_library(cann_double_meanings SHARED)
  target_link_libraries(cann_double_meanings PRIVATE meanings cann_double)
  set_target_properties(cann_double_meanings PROPERTIES LIBRARY_OUTPUT_DIRECTORY cann/lib64
                                                        INSTALL_RPATH "$ORIGIN;${torch_folder}/lib")
endif()
target_compile_definitions(
  core PRIVATE CANN_DOUBLE_MEANINGS="${PROJECT_BINARY_DIR}/cann/lib64/libcann_double_meanings.so")

function(library home name)
  add_library(${home}-${name} SHARED)
  target_link_libraries(${home}-${name} PRIVATE ${ARGN} cann_double Threads::Threads)
  set_target_properties(${home}-${name} PROPERTIES OUTPUT_NAME ${name}
                                                   LIBRARY_OUTPUT_DIRECTORY ${home}/lib64)
  if(home STREQUAL old-cann)
    target_link_options(${home}-${name} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/old.map)
  endif()
endfunction()

foreach(home cann old-cann split-cann wide-cann)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${home}/opp)
  foreach(package ${packages})
    file(WRITE ${PROJECT_BINARY_DIR}/${home}/share/info/${package}/version.info "Version=${release}\n")
  endforeach()
  library(${home} hccl collectives)
  library(${home} ascend_ml stress)
  library(${home} nnopbase objects)
  if(home STREQUAL split-cann)
    library(${home} acl_rt runtime)
    library(${home} ascend_dump dump)
    foreach(family ${families})
      library(${home} opapi_${family} ${family} recent_${family})
    endforeach()
  elseif(home STREQUAL wide-cann)
    file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${home}/runtime ${PROJECT_BINARY_DIR}/${home}/compiler)
    library(${home} ascendcl runtime dump link_only)
    library(${home} opapi ${families} ${recent} ${home}-nnopbase)
    target_link_options(${home}-opapi PRIVATE LINKER:--no-as-needed)
    library(${home} hcomm link_only ${home}-hccl)
    target_link_options(${home}-hcomm PRIVATE LINKER:--no-as-needed)
    foreach(name acl_op_compiler ge_runner graph acl_tdt_channel)
      library(${home} ${name} link_only ${home}-ascendcl)
      target_link_options(${home}-${name} PRIVATE LINKER:--no-as-needed)
    endforeach()
  elseif(home STREQUAL old-cann)
    library(${home} ascendcl runtime dump)
    library(${home} opapi ${families})
  else()
    library(${home} ascendcl runtime dump)
    library(${home} opapi ${families} ${recent})
  endif()
endforeach()

# The double's own tests, which `home()` does not wait for.
part(checks -O0 checks/main.cpp checks/runtime.cpp checks/hccl.cpp checks/aclnn.cpp)
set_target_properties(checks PROPERTIES EXCLUDE_FROM_ALL ON)
add_executable(double_tests EXCLUDE_FROM_ALL)
target_link_options(double_tests PRIVATE LINKER:--no-as-needed)
target_link_libraries(double_tests PRIVATE checks cann-ascendcl cann-hccl cann-ascend_ml
                                           cann-nnopbase cann-opapi
                                           Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(double_tests PROPERTIES INSTALL_RPATH "$ORIGIN/cann/lib64")
