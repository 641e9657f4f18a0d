"""Timing models, and latency as counts that add up."""
