"""`SampleJacobian`, and the algebra of its factors."""
