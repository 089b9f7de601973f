"""What `compare`, `explain` and `profile` are made of."""
