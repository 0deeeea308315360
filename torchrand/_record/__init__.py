"""torchrand.record: listing a thread's draws, and comparing them."""
