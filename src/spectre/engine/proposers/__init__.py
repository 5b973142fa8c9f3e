"""The proposers that run on the target's own device, as a round begins."""
