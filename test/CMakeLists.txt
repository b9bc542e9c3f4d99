add_subdirectory(interop)
