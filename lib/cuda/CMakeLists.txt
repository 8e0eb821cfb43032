# The CUDA plug-in. Only the files under device/ see the toolkit's headers.

set(NANHUNT_CUDA AUTO CACHE STRING "Build the CUDA plug-in: ON, OFF, or AUTO where the toolkit is")
set(NANHUNT_CUDA_ARCHITECTURES "75;80;90" CACHE STRING
    "Compute capabilities to compile for, as in 80;90. Newer GPUs compile the last at run time")

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
add_library(nanhunt_cuda_host OBJECT EXCLUDE_FROM_ALL ${host_sources})
target_link_libraries(nanhunt_cuda_host PUBLIC nanhunt_kernels)
target_compile_options(nanhunt_cuda_host PRIVATE -fPIC -fno-semantic-interposition -O2)

if(NOT NANHUNT_CUDA)
  return()
endif()

# As for the host: no fused multiply-add, and no fast maths.
set(nvcc_flags -std=c++20 -O2 -fmad=false --expt-relaxed-constexpr
    -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC -I${PROJECT_SOURCE_DIR}/lib)

find_package(CUDAToolkit 12 QUIET)
set(obstacle "")
if(NOT TARGET CUDA::cublas OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(obstacle "there is no CUDA toolkit of release 12 or later, with cuBLAS")
elseif(NOT NANHUNT_NVCC_THAT_WORKS STREQUAL CUDAToolkit_NVCC_EXECUTABLE)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/probe.cu "__global__ void kernel() {}\n")
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags} -ptx probe.cu
                  WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                  RESULT_VARIABLE failed ERROR_VARIABLE complaint)
  if(failed)
    set(obstacle "nvcc does not work with this compiler: ${complaint}")
  else()
    set(NANHUNT_NVCC_THAT_WORKS ${CUDAToolkit_NVCC_EXECUTABLE} CACHE INTERNAL "")
  endif()
endif()
if(obstacle AND NANHUNT_CUDA STREQUAL AUTO)
  message(STATUS "Building without the CUDA plug-in: ${obstacle}")
  return()
elseif(obstacle)
  message(FATAL_ERROR "The CUDA plug-in cannot be built: ${obstacle}")
endif()

foreach(architecture ${NANHUNT_CUDA_ARCHITECTURES})
  list(APPEND nvcc_flags -gencode arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET NANHUNT_CUDA_ARCHITECTURES -1 newest)
list(APPEND nvcc_flags -gencode arch=compute_${newest},code=compute_${newest})

# CMake's own CUDA language knows C++20 only from 3.25.2 on.
file(GLOB kernels CONFIGURE_DEPENDS device/*.cu)
set(objects "")
foreach(kernel ${kernels})
  get_filename_component(name ${kernel} NAME)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE} ${nvcc_flags}
            -MD -MF ${object}.d -c ${kernel} -o ${object}
    DEPENDS ${kernel}
    DEPFILE ${object}.d
    COMMENT "Building CUDA object ${name}.o"
    VERBATIM)
  list(APPEND objects ${object})
endforeach()

add_library(nanhunt_cuda MODULE device/gpu.cpp ${objects})
target_link_libraries(nanhunt_cuda PRIVATE nanhunt_cuda_host nanhunt_kernels CUDA::cudart_static
                      CUDA::cublas)
# The tests hold an emulated copy of the same functions, which must never be called instead.
target_link_options(nanhunt_cuda PRIVATE -Wl,--no-undefined -Wl,-Bsymbolic)
set_target_properties(nanhunt_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      INSTALL_RPATH_USE_LINK_PATH ON)
