"""Private kernels that stock modules call, and that a `TorchFunctionMode` may have to replace."""

import torch

# `TransformerEncoder` reads its padding mask's values with this, which `vmap` cannot do.
is_left_aligned = torch._nested_tensor_from_mask_left_aligned
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence
