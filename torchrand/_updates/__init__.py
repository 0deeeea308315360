"""Updates, which change a whole list of tensors in place: seeded noise, and AdamW's step."""
