"""A small DLRM on rowgrad. From the repository's root: python -m examples.dlrm --help"""
