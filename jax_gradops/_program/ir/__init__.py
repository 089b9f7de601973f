"""The graph on which the passes work, and the means to search, edit, check and print it."""
