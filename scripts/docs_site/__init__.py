"""Checks the manual, and builds it into a site with a reference for Python and C++."""
