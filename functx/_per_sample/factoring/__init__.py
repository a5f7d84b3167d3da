"""One sample's Jacobian, as factors that are read off its autograd graph."""
