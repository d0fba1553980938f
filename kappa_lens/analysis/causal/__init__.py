"""Interventions on every component or layer in turn: what causes the gap."""
