"""Tables and optimizer state that lie in the memory-mapped files of a folder.

Read _folder.py first. nn/_in_files.py connects a module to its folder.
"""
