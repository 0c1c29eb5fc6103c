"""The settings' schema, and how settings are read."""
