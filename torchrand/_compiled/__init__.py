"""What inductor is given in place of our operators on a GPU, so that they fuse and are captured."""
