"""Trainers that run from `torchrand.data.DataLoader`. Each module imports its own library."""
