"""The operations in plain torch. They run anywhere, and tests compare the others with them."""
