"""Chosen rows and columns of a Jacobian."""
