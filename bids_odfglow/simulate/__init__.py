"""Brains and cohorts with known truth."""
