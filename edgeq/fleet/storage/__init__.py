"""The fleet folder and its database. All of the fleet's SQL is in this package."""
