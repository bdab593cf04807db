cmake_minimum_required(VERSION 3.22)
project(cuda_program LANGUAGES CUDA)

find_package(gpuheap REQUIRED)
add_executable(program program.cu)
target_link_libraries(program PRIVATE gpuheap::gpuheap)
