"""The commands that run the service, or ask how it is doing."""
