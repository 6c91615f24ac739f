"""What a model keeps from one engine to the next."""
