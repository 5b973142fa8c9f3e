"""ZeroMQ sockets that carry the messages between targets and drafters, and the keys that guard them."""
