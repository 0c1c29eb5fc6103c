"""From settings to the objects that they name."""
