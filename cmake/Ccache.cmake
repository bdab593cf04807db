# Compiles through ccache if it is installed and no other launcher was chosen. ccache then sees only
# paths relative to the build's folder, so its results serve any checkout and pip's isolated builds.
find_program(GPUHEAP_CCACHE ccache NO_CACHE)
if(GPUHEAP_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${GPUHEAP_CCACHE})
  set(compiling_with_ccache ON)
endif()

# pip installs the build's requirements under a random path, and ccache tells headers apart by their
# paths. This points `variable` at a link to its folder, which has the same name in every build.
function(give_stable_path variable name)
  if(compiling_with_ccache)
    file(CREATE_LINK ${${variable}} ${PROJECT_BINARY_DIR}/${name} RESULT failure SYMBOLIC)
    if(NOT failure)
      set(${variable} ${PROJECT_BINARY_DIR}/${name} PARENT_SCOPE)
    endif()
  endif()
endfunction()
