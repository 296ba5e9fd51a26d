"""Imports from and exports to other model formats."""
