"""Values, limits, files and the compile cache: what every other layer builds on."""
