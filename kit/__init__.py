"""The part of the kit that Python uses: the workloads, and the ids that C++ draws for them."""
