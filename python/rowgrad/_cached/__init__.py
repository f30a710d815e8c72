"""Cached tables, whose rows lie in host memory while the device holds only the recent ones.

The whole of a weight or a state in host memory is called its home. Read _homes.py first. The
package _mapped decides which rows are cached.
"""
