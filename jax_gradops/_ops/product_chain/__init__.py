"""Matrix products and loops that run together on blocks of rows, as attention does."""
