"""Reading prompts from users' files and from captured traffic."""
