"""What a server shows at /metrics and on its status page."""
