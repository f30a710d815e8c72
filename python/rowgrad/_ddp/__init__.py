"""Tables under DistributedDataParallel, whose ranks exchange ids in place of dense gradients.

Read _replicas.py first, which decides when. _exchange.py decides what is sent, and _message.py how.
"""
