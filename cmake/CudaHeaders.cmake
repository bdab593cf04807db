# Finds cuda.h, all that the build needs of CUDA: first in NVIDIA's wheel, then in a toolkit.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import sys; print(';'.join(sys.path))"
  OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)

find_path(GPUHEAP_CUDA_INCLUDE_DIR cuda.h NO_CACHE
  HINTS ${python_path} ENV CUDA_HOME ENV CUDA_PATH
  PATHS /usr/local/cuda
  PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include include)

if(NOT GPUHEAP_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR
    "cuda.h was not found. Run `pip install nvidia-cuda-runtime`, or set CUDA_HOME to a toolkit "
    "of CUDA 12.5 or later.")
endif()
