# find_package(TorchNpu) gives the target TorchNpu::torch_npu, which brings libtorch with it.
#
# It does not call find_package(Torch), which demands a CUDA toolkit whenever torch is a CUDA build.
if(TARGET TorchNpu::torch_npu)
  return()
endif()

get_filename_component(_torch_npu_folder "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
find_path(TORCH_NPU_TORCH_FOLDER include/torch/library.h NO_DEFAULT_PATH
          PATHS "${_torch_npu_folder}/../torch" ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
          PATH_SUFFIXES ../..
          DOC "The folder of the torch package")
if(NOT TORCH_NPU_TORCH_FOLDER)
  set(TorchNpu_FOUND FALSE)
  set(TorchNpu_NOT_FOUND_MESSAGE
      "torch is not beside ${_torch_npu_folder}. Add torch.utils.cmake_prefix_path to CMAKE_PREFIX_PATH.")
  return()
endif()

add_library(TorchNpu::torch_npu INTERFACE IMPORTED)
target_compile_features(TorchNpu::torch_npu INTERFACE cxx_std_20)
target_include_directories(TorchNpu::torch_npu INTERFACE "${_torch_npu_folder}/include"
                           "${TORCH_NPU_TORCH_FOLDER}/include"
                           "${TORCH_NPU_TORCH_FOLDER}/include/torch/csrc/api/include")
target_link_libraries(TorchNpu::torch_npu INTERFACE "${_torch_npu_folder}/lib/libtorch_npu.so"
                      "${TORCH_NPU_TORCH_FOLDER}/lib/libtorch_cpu.so"
                      "${TORCH_NPU_TORCH_FOLDER}/lib/libc10.so")
