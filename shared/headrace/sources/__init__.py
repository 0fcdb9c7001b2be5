"""Where rows come from, besides the inbox: named files and landing folders."""
