"""Keeping every version of a row, for tables with `scd2`. Begin with `rule`."""
