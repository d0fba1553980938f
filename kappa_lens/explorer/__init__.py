"""The live explorer for notebooks."""
