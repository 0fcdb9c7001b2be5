"""The machines of a campaign: their network, disks and clocks, and the servers on them."""
