"""Block matrices for C and Fortran: a CMake project, and the Python that its library embeds."""
