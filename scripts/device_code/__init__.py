"""Reads the code that the GPU compilers made, and finds what is wrong with it."""
