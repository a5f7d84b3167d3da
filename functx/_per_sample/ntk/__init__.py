"""The neural tangent kernel, in one process or several."""
