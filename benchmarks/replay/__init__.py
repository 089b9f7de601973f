"""Shows how the programs that a commit lowers differ from those of the working tree."""
