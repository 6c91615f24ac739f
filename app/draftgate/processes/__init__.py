"""Child processes: their groups, their output and their log files."""
