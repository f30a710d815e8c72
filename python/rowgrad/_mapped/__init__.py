"""What keyed and cached tables share: a map that gives each key a slot, which is a row.

A lookup first turns its keys into slots, and is an ordinary one from there on. Slot 0 stands for a
key that has no row. Read _slot_lookup.py and _slots.py first. The package _cached adds what only
cached tables need.
"""
