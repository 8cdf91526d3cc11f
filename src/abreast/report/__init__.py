"""One HTML page about run folders, made from their logs alone."""
