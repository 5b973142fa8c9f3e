"""Shows the results of a benchmark: as tables in a terminal, and as a page with plots."""
