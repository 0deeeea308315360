"""Converting a program, so that torchrand makes stock PyTorch's random calls."""
