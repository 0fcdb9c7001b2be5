"""The beat schedule, and what decides that work is due."""
