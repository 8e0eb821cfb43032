# HDF5 and OpenBLAS are linked statically where their archives exist. The command then starts in
# a fraction of the time, and runs on machines that have neither.

find_package(Threads REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas openblas-pthread REQUIRED)
find_library(OPENBLAS_LIBRARY NAMES libopenblas.a openblas REQUIRED)
add_library(nanhunt_openblas INTERFACE)
target_include_directories(nanhunt_openblas SYSTEM INTERFACE ${OPENBLAS_INCLUDE_DIR})
target_link_libraries(nanhunt_openblas INTERFACE ${OPENBLAS_LIBRARY} Threads::Threads m)

find_path(HDF5_INCLUDE_DIR hdf5.h PATH_SUFFIXES hdf5/serial REQUIRED)
find_library(HDF5_LIBRARY NAMES libhdf5_serial.a libhdf5.a hdf5_serial hdf5 REQUIRED)
add_library(nanhunt_hdf5 INTERFACE)
target_include_directories(nanhunt_hdf5 SYSTEM INTERFACE ${HDF5_INCLUDE_DIR})
target_link_libraries(nanhunt_hdf5 INTERFACE ${HDF5_LIBRARY})
if(HDF5_LIBRARY MATCHES "\\.a$")
  foreach(filter sz aec z)
    find_library(HDF5_${filter}_LIBRARY NAMES lib${filter}.a ${filter} REQUIRED)
    target_link_libraries(nanhunt_hdf5 INTERFACE ${HDF5_${filter}_LIBRARY})
  endforeach()
  target_link_libraries(nanhunt_hdf5 INTERFACE ${CMAKE_DL_LIBS} Threads::Threads)
endif()
