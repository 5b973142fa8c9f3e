"""The requests and responses of each API that clients speak."""
