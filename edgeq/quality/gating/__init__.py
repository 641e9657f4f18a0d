"""The gate: whether a candidate is as good as the model that it would replace."""
