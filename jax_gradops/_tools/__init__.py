"""What `explain` and `profile` are made of."""
