"""Reading a request's body within the limits."""
