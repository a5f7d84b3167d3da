"""What a transform is given: its options, the parameters, the batch, and what `f` returns."""
