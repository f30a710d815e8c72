"""What lies behind rowgrad.optim: the step, the parameter groups, the state and its checkpoints.

Read _optimizer.py first. Throughout, a "kind" is the library's name for an optimizer's formula.
"""
