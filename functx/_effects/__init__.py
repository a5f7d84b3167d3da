"""What a call of `f` reads from outside, writes, draws and hooks, and how state is put back."""
