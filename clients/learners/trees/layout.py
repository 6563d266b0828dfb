"""How a forest lies in a flat model.

A forest is [trees, outputs, fields, 2^depth]. Node 1 is a tree's root, and node i has the children
2i and 2i + 1. A row goes left if its bin is below the node's cut, or if it is missing and the node
says so. So a node of zeros, which has no split, sends every row right.
"""

INPUT, CUT, MISSING_LEFT, GAIN, LEAF = range(FIELDS := 5)
"""A node's fields. Leaves are numbered from 0, and a gain at node 0 marks a finished tree."""
MISSING = 255
"""The bin of a missing value."""
