"""The CMake project of `smm-generate --library`, for callers in C and Fortran."""
