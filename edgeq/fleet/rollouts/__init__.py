"""How a signed release spreads, and the commands that steer it."""
