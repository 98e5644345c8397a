# Links to the installed torch by hand: its own CMake package demands a CUDA toolkit whenever torch
# is a CUDA build. pybind11 comes from torch's headers, because the two share Python types.
execute_process(
  COMMAND ${CMAKE_COMMAND} -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 ${Python_EXECUTABLE} -W ignore -c
          "import torch; print(torch.__path__[0])"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(torch_cpp INTERFACE)
target_include_directories(torch_cpp SYSTEM INTERFACE ${CMAKE_CURRENT_LIST_DIR}/include
                           ${torch_folder}/include ${torch_folder}/include/torch/csrc/api/include)
# With this, ATen's own headers include only the operators that they call.
target_compile_definitions(torch_cpp INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(torch_cpp INTERFACE ${torch_folder}/lib/libtorch_cpu.so
                      ${torch_folder}/lib/libc10.so)

add_library(torch_python INTERFACE)
target_link_libraries(torch_python INTERFACE ${torch_folder}/lib/libtorch_python.so)
