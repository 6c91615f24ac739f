"""`draftgate train`: answers, hidden states, the trainer and its judging."""
