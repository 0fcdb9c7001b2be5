"""Where rows come from, besides the inbox: named files, landing folders, topics and databases."""
