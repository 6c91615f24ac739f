"""The routes that the gateway answers by itself."""
