"""Which requests may enter a model's engine, and when."""
