"""How records combine with stored rows. Begin with `protocol`."""
