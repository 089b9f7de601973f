"""Times the programs of a commit and of the working tree in turns."""
