"""How records combine with stored rows. Begin with `protocol`. Only `tombstones` does I/O."""
