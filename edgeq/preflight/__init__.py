"""Decides whether a device's backends would run a model correctly, without running it."""

EDGETPU_OPERATOR = "edgetpu-custom-op"
