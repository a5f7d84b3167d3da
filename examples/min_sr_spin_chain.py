"""Natural-gradient (minSR) steps towards the ground state of a transverse-field Ising ring.

A network gives log ψ for each configuration of spins. Stochastic reconfiguration solves a system as
large as the parameters; minSR solves one as large as the samples, whose matrix is the kernel.
"""

import torch
from torch import nn
from torch.func import functional_call

from functx import params_of, per_sample_jacrev, per_sample_linearize, ravel_pytree

SPINS, FIELD, SAMPLES, STEPS, RATE, SHIFT = 8, 1.0, 128, 100, 0.05, 1e-3

torch.manual_seed(0)
states = torch.arange(2**SPINS)
bits = 2 ** torch.arange(SPINS)
spins = torch.where(states[:, None] & bits > 0, 1.0, -1.0).double()
hamiltonian = torch.diag(-(spins * spins.roll(1, 1)).sum(1))
hamiltonian[states[:, None], states[:, None] ^ bits] = -FIELD
exact = torch.linalg.eigvalsh(hamiltonian)[0]

net = nn.Sequential(nn.Linear(SPINS, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
params = params_of(net.double())
centre = (torch.eye(SAMPLES).double() - 1 / SAMPLES) / SAMPLES**0.5


def log_psi(params, x):
    return functional_call(net, params, x).squeeze(-1)


def min_sr_direction(params, x, local_energies):
    """Jᵀ (J Jᵀ + shift)⁻¹ ε for centred J and ε, from one pass and with no dense J."""
    _, J = per_sample_linearize(log_psi)(params, x)
    kernel = centre @ J.gram() @ centre
    solution = torch.linalg.solve(kernel + SHIFT * torch.eye(SAMPLES), centre @ local_energies)
    return J.vjp(centre @ solution)


energies = []
for step in range(STEPS + 1):
    psi = log_psi(params, spins).exp()  # The ring is small enough to sample from exactly.
    energies.append(psi @ hamiltonian @ psi / (psi @ psi))
    if step % 20 == 0:
        print(f"step {step:3}: energy {energies[-1]:.5f}")
    drawn = torch.multinomial(psi**2, SAMPLES, replacement=True)
    local_energies = (hamiltonian @ psi / psi)[drawn]
    direction = min_sr_direction(params, spins[drawn], local_energies)

    if step == 0:  # The same direction, from the system as large as the parameters.
        J = centre @ per_sample_jacrev(log_psi, flat=True)(params, spins[drawn])
        metric = J.T @ J + SHIFT * torch.eye(J.shape[1])
        plain = torch.linalg.solve(metric, J.T @ centre @ local_energies)
        torch.testing.assert_close(ravel_pytree(direction)[0], plain)
    params = {name: p - RATE * direction[name] for name, p in params.items()}

print(f"exact:    energy {exact:.5f}")
assert exact <= energies[-1] < exact * (1 - 1e-3) < energies[0]
