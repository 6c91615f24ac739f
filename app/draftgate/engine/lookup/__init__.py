"""Drafts copied from a request's own text or its prediction, in place of the drafter's."""
