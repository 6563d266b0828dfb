"""Differential privacy at a node: the noisy steps, their jobs, and a site's budget."""
