"""Intervene on every component or layer in turn, to find what causes the gap."""
