"""What a server shows at /metrics."""
