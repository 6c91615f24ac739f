"""Takes new revisions of a head from a folder, and keeps those that win on live traffic."""
