"""A sweep's results, as a page and as plain text."""
