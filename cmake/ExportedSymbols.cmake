# Writes the version script of libgpuheap.so: the C calls, and what the bindings' objects refer to.
# Everything else stays inside the library, where no other program can clash with it or rely on it.
# Run as a script, with NM, OBJECTS and OUTPUT set.

execute_process(COMMAND ${NM} --undefined-only --portability ${OBJECTS}
  OUTPUT_VARIABLE undefined COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "_Z[A-Z]*N[A-Z]*7gpuheap[A-Za-z0-9_]*" needed "${undefined}")
list(REMOVE_DUPLICATES needed)
list(SORT needed)
list(JOIN needed ";\n    " names)
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "{\n  global:\n    gpuheap[A-Z]*;\n    InitializeInjection;\n    ${names};\n  local: *;\n};\n")
