"""What must hold after a campaign."""
