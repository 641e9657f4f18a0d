"""From a model's files to a signed release: what it inherits, the gate, and who can run it."""
