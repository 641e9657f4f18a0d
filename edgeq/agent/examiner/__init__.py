"""The short-lived child that checks, compiles, times and tests a release for the agent.

A model on the CPU runs in here, so that nothing of the gate is left in a serving worker. One on an
exclusive device runs in the worker that owns the device, and is reached as an app would.
"""
