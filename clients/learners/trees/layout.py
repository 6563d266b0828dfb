"""How a forest lies in a flat model.

A forest is [trees, outputs, fields, 2^depth]. Node 1 is a tree's root, and node i has the children
2i and 2i + 1. A row goes left if its bin is below the node's cut, if its category is in the node's
set, or if it is missing and the node says so. So a node of zeros, which has no split, sends every
row right.
"""

INPUT, CUT, MISSING_LEFT, GAIN, LEAF, SET = range(6)
"""A node's fields. Leaves are numbered from 0, and a gain at node 0 marks a finished tree.

The fields from `SET` on have a bit for each category. A forest without categories has none.
"""
BITS = 24
"""How many bits a field has. Single precision holds such a number exactly."""
BY_SET = -1
"""The cut of a node that splits by its set."""
MISSING = 65535
"""The bin of a missing value."""
