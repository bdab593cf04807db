# The library that stands in for libcuda.so.1. It is linked against an empty library of another
# name. At run time that name is a link to the real driver: see gpuheap/_launching/shim.py.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(cuda-driver SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)

add_library(gpuheap_shim MODULE cpp/frontends/shim/libcuda/libcuda.cpp)
target_include_directories(gpuheap_shim PRIVATE cpp)
target_compile_options(gpuheap_shim PRIVATE ${warnings} -fno-exceptions -fvisibility=hidden)
target_link_libraries(gpuheap_shim PRIVATE
  -Wl,--no-as-needed cuda-driver -Wl,--as-needed ${CMAKE_DL_LIBS})
# The old kind of search path comes before LD_LIBRARY_PATH, so the links beside the shim always win.
target_link_options(gpuheap_shim PRIVATE LINKER:-soname,libcuda.so.1,-z,nodelete,--disable-new-dtags)
set_target_properties(gpuheap_shim PROPERTIES INSTALL_RPATH "$ORIGIN" BUILD_WITH_INSTALL_RPATH ON)
