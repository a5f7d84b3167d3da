"""A second device, `"sim"`, that holds real values on a CPU build of torch.

Its tensors are plain `torch.Tensor`s on torch's PrivateUse1 backend, so functx takes the paths that
it would on a GPU. Each operator runs its CPU kernel on the same memory. As on CUDA, mixed devices
are refused, draws come from the device's own generator, and backward passes run in another thread.
Its autocast covers only products. It lacks sparse layouts, generators of one's own and Inductor.

Registering a backend cannot be undone, so only `--device sim` imports this module.
"""

import ctypes
import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

from functx._torch.calls import map_tensors, tensors_in
from functx._torch.constants import only_inlined
from tests.devices.cells import CELLS

aten = torch.ops.aten
_generator = torch.Generator()
_drawing = threading.Lock()
_observers = []  # functions of (name, args, kwargs), which may count an operator or refuse it


class _Backend(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        pass


class _Guard(backend_registration._DummyDeviceGuard):
    """torch calls this with a hook's error still pending, and would abort. `_Engine` raises it."""

    errors: ClassVar[list[BaseException]] = []

    @only_inlined
    def type_(self):
        try:
            _raise_pending_error()
        except BaseException as error:
            self.errors.append(error)
        return super().type_()


class _Engine(torch._C._ImperativeEngine):
    def run_backward(self, *args, **kwargs):
        try:
            return super().run_backward(*args, **kwargs)
        except SystemError as lost:
            raise _Guard.errors.pop() if _Guard.errors else lost from None


_raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # as ctypes does after any call
backend_registration._setup_privateuseone_for_python_backend("sim", _Backend(), None, _Guard())
torch.autograd.Variable._execution_engine = _Engine()
DEVICE = torch.device("sim:0")
if hasattr(torch.compiler, "set_default_backend"):
    torch.compiler.set_default_backend("aot_eager")  # It traces all that Inductor would.

# Their results' sizes or values must reach the host.
_SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_SYNCING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # They take CPU indices.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_DOUBLES = {torch.float64, torch.complex128}
_ALLOCATING = {"empty", "empty_strided", "resize_"}


@contextmanager
def observing(observer):
    """Show each operator that runs on the device to `observer`."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextmanager
def counting():
    """Counts of `"kernels"`, host `"syncs"`, `"uploads"` and `"uploaded bytes"` in the block."""
    counts = Counter()

    def count(name, args, kwargs):
        if name == "copy_" and args[0].device != args[1].device:
            up = args[0].device == DEVICE
            counts.update({"uploads": 1, "uploaded bytes": args[1].nbytes} if up else {"syncs": 1})
        elif name not in _ALLOCATING:
            indices = [i for i in args[1] if i is not None] if name in _INDEXING else []
            counts["kernels"] += 1
            counts["syncs"] += (name in _SYNCING and kwargs.get("output_size") is None) or any(
                i.dtype == torch.bool and i.device == DEVICE for i in indices
            )
            counts["uploads"] += sum(i.device != DEVICE for i in indices)
            counts["uploaded bytes"] += sum(i.nbytes for i in indices if i.device != DEVICE)

    with observing(count):
        yield counts


def like_cuda(name, args, kwargs):
    """An observer that refuses what CUDA has no kernel for, as torch's OpInfo database lists it."""
    dtype = args[0].dtype if args and isinstance(args[0], Tensor) else torch.float32
    exact = not (dtype.is_floating_point or dtype.is_complex)
    if name in _PRODUCTS and exact:
        raise NotImplementedError(f"CUDA has no {name} for {dtype}")
    if name.startswith("scatter_reduce") and args[4] != "sum":
        if dtype == torch.bool or dtype.is_complex:
            raise NotImplementedError(f"CUDA has no {name} by {args[4]} for {dtype}")
        if args[4] == "prod" and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"CUDA has no deterministic {name} by prod")


def like_mps(name, args, kwargs):
    """An observer that refuses what MPS has no kernel for."""
    dtypes = [x.dtype for x in tensors_in(args, kwargs) if x.device == DEVICE]
    dtypes += [x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)]
    if _DOUBLES.intersection(dtypes):
        raise TypeError(f"MPS has no float64, which {name} was given")
    scatters = name.startswith("scatter_reduce") and args[4] in ("prod", "amin", "amax")
    if scatters and args[0].dtype == torch.int64:
        raise RuntimeError(f"MPS has no {name} by {args[4]} for int64")


@contextmanager
def tf32():
    """Allow TF32, so that the device rounds the operands of its products as tensor cores do."""
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _rounded_to_tf32(x):
    if x.dtype != torch.float32 or x.ndim < 2:
        return x
    dropped = 23 - 10  # bits of the mantissa
    bits = x.resolve_neg().contiguous().view(torch.int32)
    return ((bits + 2 ** (dropped - 1)) >> dropped << dropped).view(torch.float32)


def _alias(storage, device):
    """The memory of `storage`, as a storage on `device` that keeps it alive."""
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    alias.owner = storage
    return alias


def _host_storage(storage):
    """Only an owner can be resized. A storage that torch makes to save a tensor has none."""
    return storage.owner if hasattr(storage, "owner") else _alias(storage, torch.device("cpu"))


def _on_host(x):
    if x.device != DEVICE:
        return x
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    host.set_(_host_storage(x.untyped_storage()), x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(host, x.is_conj())
    torch._C._set_neg(host, x.is_neg())
    return host


def _point_at(x, host):
    """Make the device tensor `x` an alias of `host`."""
    layout = _alias(host.untyped_storage(), DEVICE), host.storage_offset(), host.shape
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, x, *layout, host.stride())


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    if storage.device != DEVICE:
        return clone(storage)
    return _alias(clone(_host_storage(storage)), DEVICE)


def _load_storage(storage, location):
    return _alias(storage, DEVICE) if location.startswith(DEVICE.type) else None


# `deepcopy` and `pickle` would ask for the device's allocator, which Python cannot register.
torch.UntypedStorage.clone = _clone_storage
torch.serialization.register_package(0, lambda storage: None, _load_storage)


def _on_device(host):
    x = _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)
    torch._C._set_conj(x, host.is_conj())
    return x


def _refuse_mixed_devices(name, args, kwargs):
    checked = (args[0], *args[2:]) if name in _INDEXING else (args, kwargs)
    if any(x.device != DEVICE and x.ndim > 0 for x in tensors_in(checked)):
        raise RuntimeError(f"{name} expected all tensors on {DEVICE}, and found one on the CPU")
    if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
        raise RuntimeError(f"{name} expected a generator on {DEVICE}, and found one on the CPU")


def _run(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        if name != "copy_":
            _refuse_mixed_devices(name, args, kwargs)
        for observer in _observers:
            observer(name, args, kwargs)
        owners = {}

        def lend(x):
            host = _on_host(x)
            owners[id(host)] = x, host
            return host

        args, kwargs = map_tensors(lend, (args, kwargs))
        if name in _PRODUCTS and torch.get_float32_matmul_precision() != "highest":
            args = map_tensors(_rounded_to_tf32, args)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        with _own_generator(torch.Tag.nondeterministic_seeded in op.tags):
            result = _callable_with(op, args)(*args, **kwargs)

        def give_back(host):
            if id(host) not in owners:
                return _on_device(host)
            x = owners[id(host)][0]
            resized = (x.shape, x.stride()) != (host.shape, host.stride())
            return _point_at(x, host) if resized else x

        return map_tensors(give_back, result)


def _callable_with(op, args):
    """A number that torch passes as a tensor reaches Python as a number, for another overload."""
    if op is aten._efficientzerotensor.default:  # Its result has no memory to share.
        return aten.zeros.default
    if op is aten.histc.default:  # Unlike the CPU's, CUDA's takes integers.
        return lambda x, *rest: op(x.double(), *rest).to(x.dtype)
    numbers = any(isinstance(args[at], int | float | complex) for at in _tensor_positions(op))
    return op.overloadpacket if numbers else op


@cache
def _tensor_positions(op):
    arguments = enumerate(op._schema.arguments)
    return [at for at, a in arguments if str(a.type) == "Tensor" and not a.kwarg_only]


@contextmanager
def _own_generator(draws):
    if not draws:
        yield
        return
    with _drawing:
        outer = torch.get_rng_state()
        torch.set_rng_state(_generator.get_state())
        try:
            yield
        finally:
            _generator.set_state(torch.get_rng_state())
            torch.set_rng_state(outer)


def _kernel(op):
    touches_values = not (op.is_view or op._schema.name == "aten::set_")

    @only_inlined  # The compiler must not take a kernel for a part of the program.
    def kernel(*args, **kwargs):
        return _run(op, *args, **kwargs) if touches_values else op.redispatch(_CPU, *args, **kwargs)

    return kernel


def _operators():
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        if namespace == "aten":
            yield getattr(getattr(aten, packet), overload or "default")
    yield from (aten.copy_.default, aten.convolution.default, aten.convolution_backward.default)


_CPU = DispatchKeySet(DispatchKey.CPU)
_LIBRARY = torch.library.Library("aten", "IMPL")
for _op in _operators():
    _LIBRARY.impl(_op, _kernel(_op), "PrivateUse1")
for _name, _cell in CELLS.items():
    _LIBRARY.impl(_name, only_inlined(_cell), "PrivateUse1")


def _narrowed(op):
    def narrow(x):
        return x.to(torch.get_autocast_dtype("sim")) if x.dtype == torch.float32 else x

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
            return op(*map_tensors(narrow, args), **kwargs)

    return kernel


_FALLBACKS = torch.library.Library("_", "IMPL")
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in ("linear", "matmul", "mm", "addmm", "bmm", "conv2d"):
    _LIBRARY.impl(_name, _narrowed(getattr(aten, _name).default), "AutocastPrivateUse1")
