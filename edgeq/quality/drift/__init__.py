"""Notices when live calls stop looking like a release's samples."""
