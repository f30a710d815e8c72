"""The lookup as torch sees it: its operators, its derivatives, and the plan that it starts early.

Read _lookup.py first. Every module's forward pass ends there, but for an Embedding's direct way.
"""
