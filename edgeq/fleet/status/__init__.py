"""The fleet as people see it, in the terminal, as JSON and on the dashboard."""
