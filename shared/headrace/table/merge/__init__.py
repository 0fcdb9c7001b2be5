"""How records combine with stored rows. The rules do no I/O."""
