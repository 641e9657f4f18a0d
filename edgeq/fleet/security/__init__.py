"""Keys, signatures, certificates and logins, and the making of a fleet."""
