# One library for each folder. A folder uses only those above it.
function(nanhunt_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(nanhunt_${folder} STATIC ${sources})
  target_include_directories(nanhunt_${folder} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(nanhunt_${folder} PUBLIC ${ARGN})
endfunction()

nanhunt_library(tensor Threads::Threads)
nanhunt_library(graph nanhunt_tensor)
nanhunt_library(kernels nanhunt_graph ${CMAKE_DL_LIBS})
# The CUDA plug-in links these too.
foreach(folder tensor graph kernels)
  target_compile_options(nanhunt_${folder} PRIVATE -fPIC -fno-semantic-interposition)
endforeach()
nanhunt_library(cpu nanhunt_kernels)
target_link_libraries(nanhunt_cpu PRIVATE nanhunt_openblas)
# See cpu/blas_memory.cpp.
target_link_options(nanhunt_cpu INTERFACE LINKER:--wrap=blas_memory_alloc,--wrap=mmap
                    LINKER:--undefined=__wrap_mmap)
# Neither changes a value. The first lets branches be vectorised; the second is needed because
# elements are moved and scanned as integers.
target_compile_options(nanhunt_cpu PRIVATE -fno-trapping-math -fno-strict-aliasing)
# Its declarations of glibc's vector maths must not reach the other files.
set_source_files_properties(cpu/functor_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A matrix product may fuse its multiply-adds, as BLAS does.
set_source_files_properties(cpu/direct_product.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
add_subdirectory(cuda)
nanhunt_library(trace nanhunt_graph)
target_include_directories(nanhunt_trace SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(nanhunt_trace PRIVATE nanhunt_hdf5 nlohmann_json::nlohmann_json)
nanhunt_library(record nanhunt_trace)
target_link_libraries(nanhunt_record PRIVATE nlohmann_json::nlohmann_json)
nanhunt_library(replay nanhunt_kernels)
nanhunt_library(finding nanhunt_graph)
nanhunt_library(blame nanhunt_replay nanhunt_finding)
nanhunt_library(patch nanhunt_blame)
nanhunt_library(causes nanhunt_patch)
include(${PROJECT_SOURCE_DIR}/cmake/cause_pages.cmake)
gather_cause_pages(${CMAKE_CURRENT_BINARY_DIR}/generated/cause_pages.inc)
target_include_directories(nanhunt_causes PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
nanhunt_library(diagnose nanhunt_causes nanhunt_trace nanhunt_cpu)
nanhunt_library(reduce nanhunt_diagnose)
nanhunt_library(audit nanhunt_diagnose)
nanhunt_library(report nanhunt_finding nanhunt_trace)
target_link_libraries(nanhunt_report PRIVATE nlohmann_json::nlohmann_json)
include(${PROJECT_SOURCE_DIR}/cmake/page_assets.cmake)
gather_page_assets(${CMAKE_CURRENT_BINARY_DIR}/generated/page_assets.inc)
target_include_directories(nanhunt_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# These run once for each finding, not for each element, so spare the compile time.
foreach(folder trace record finding patch causes diagnose reduce audit report)
  target_compile_options(nanhunt_${folder} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
set_source_files_properties(trace/hash.cpp PROPERTIES COMPILE_OPTIONS -O3)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" AND NANHUNT_VECTOR_MATHS)
  set_source_files_properties(trace/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS "-O3;-mavx2")
endif()
