"""Excel workbooks, whose sheets are read as the CSV that they would be saved as."""
