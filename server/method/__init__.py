"""The method's tensor functions, without I/O."""
