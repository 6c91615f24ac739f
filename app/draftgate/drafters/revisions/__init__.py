"""A folder of revisions of a head, which a trainer and its servers share."""
