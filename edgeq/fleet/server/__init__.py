"""`edgeq server`: hears devices, moves rollouts, publishes the plan and serves files."""
