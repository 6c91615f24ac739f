"""Reading the config again, and carrying out what differs."""
