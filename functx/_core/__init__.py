"""What every transform stands on: argument checks, trees, chunking and torch's private API."""
