"""What to ask for, wait for and verify, and the estimates that decide it."""
