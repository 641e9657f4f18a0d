"""Calibrating and quantizing a float model, and comparing the result layer by layer."""
