"""A stock server as a drafter: the link on one side, the server's own HTTP API on the other."""
