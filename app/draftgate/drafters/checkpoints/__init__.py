"""Reading a checkpoint's config and tensor headers, from a folder or the hub."""
