"""Writing a stream that is too long for memory, in one commit. Begin with `stream_writer`."""
