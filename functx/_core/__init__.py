"""What every transform stands on: trees, arguments, the loop of products, guards and memory."""
