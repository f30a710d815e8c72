"""A table-batched weight's gradient, which waits for its step as ids and is never built.

Read _owner.py first. _backward.py fills the queue of _queue.py, and the other files make `.grad`
behave for a training loop as if the gradient were an ordinary one.
"""
