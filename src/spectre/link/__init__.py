"""ZeroMQ sockets between targets and their drafters, and the keys that guard them."""
