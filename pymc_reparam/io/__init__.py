"""Storage of a model and its draws in one netCDF file."""
