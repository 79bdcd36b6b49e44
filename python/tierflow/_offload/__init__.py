"""Whole models: offloading them, building them into the tiers, and several ranks."""
