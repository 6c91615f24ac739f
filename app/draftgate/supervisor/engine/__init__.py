"""One engine process: starting it, talking to it, watching it, and why it failed."""
