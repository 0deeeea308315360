"""What inductor is given in place of our operators, so that they merge, fuse and are captured."""
