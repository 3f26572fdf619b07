"""Weight formats, and the modules that hold quantised weights."""
