"""Times rowgrad beside FBGEMM and torch, through their Python modules."""
