"""Jacobians whose cost follows the unknowns of one element, not the colours of the whole matrix.

A residual on a mesh is `scatter(g(gather(x)))`, where `g` treats each element apart. Its Jacobian
is `S @ G @ P`: `S` and `P` are given by indices, and `G` is block diagonal, so it takes one product
for each row of a block. Boundary conditions and other terms add more factors and more summands. A
Hessian is the Jacobian of a gradient, whose graph has the same form.

All this is read off the autograd graph of each call (`reading`, `rules`), which is cut into such
factors (`chain`). If that is cheaper than colours (`costs`), the factors are multiplied out on
their indices (`layout`), once, and on their numbers (`assembly`), each time.
"""
