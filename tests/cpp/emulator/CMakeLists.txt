# The CUDA plug-in's sources, built against the emulator. It is never installed.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/lib/cuda/device/*.cu)
file(GLOB sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/lib/cuda/device/*.cpp)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(emulated_cuda SHARED ${sources} ${kernels})
target_include_directories(emulated_cuda PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(emulated_cuda PRIVATE nanhunt_cuda_host nanhunt_kernels)
target_compile_options(emulated_cuda PRIVATE -O2 -fno-semantic-interposition -fno-strict-aliasing)
target_link_options(emulated_cuda PRIVATE -Wl,-Bsymbolic-functions)
set_target_properties(emulated_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
if(NANHUNT_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # AddressSanitizer cannot follow the jumps between the threads' stacks.
  target_compile_options(emulated_cuda PRIVATE --param=asan-stack=0)
endif()
