"""Gives each of PyTorch's ops a CUDA kernel that runs its CPU kernel on the same bytes.

All that lies above the kernels stays PyTorch's own: the allocator, streams, autograd's threads,
autocast and the generators' state.
"""

import threading
import warnings
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

import torch

from fake_gpu import cuda_only, library, nccl

_DEVICE_BIT = 1 << 52  # As in card.h.
_CPU = torch.device("cpu")

# Like those of views, the CUDA kernels of these handle only memory and shapes, and so they work.
_NATIVE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# These have one kernel for all devices, which goes on to compiled code.
_COMMON = {"convolution"}
_INDEXING = {"index", "_unsafe_index", "index_put_", "_index_put_impl_"}
# These ops on sparse tensors have compiled kernels. The tests' others are made of dense ops.
_SPARSE = ("_coalesce.default", "sparse_mask.default", "add_.Tensor")
_SUBSTITUTES = cuda_only.KERNELS | {"alltoall_": nccl.all_to_all}

_libraries = {}
_drawing = threading.RLock()


def adapt():
    for kernel in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(False)
    torch.backends.cudnn.enabled = False
    nccl.adapt()
    # A process that makes no CUDA tensor is spared the time.
    torch.cuda._lazy_call(_override_all)


def on_host(tensor):
    """A CPU tensor over the bytes of a CUDA tensor."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CPU)
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    if not address & _DEVICE_BIT:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    there = torch._C._construct_storage_from_data_pointer(
        address & ~_DEVICE_BIT, _CPU, storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    view.set_(there, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        view = view.conj()
    return view._neg_view() if tensor.is_neg() else view


def run_on_host(name):
    """Gives an op of another library such a kernel. `name` is "namespace::op[.overload]"."""
    _override(name, _HostKernel(name))


def _override(name, kernel, key="CUDA"):
    namespace = name.partition("::")[0]
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _libraries[namespace].impl(name, kernel, key, allow_override=True)


def _override_all():
    names = set(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))
    for name in names | {f"aten::{name}" for name in _COMMON}:
        namespace, _, short = name.partition("::")
        base, _, overload = short.partition(".")
        if namespace not in ("aten", "c10d") or base in _NATIVE:
            continue
        results = torch._C._get_schema(f"{namespace}::{base}", overload).returns
        if not any(one.alias_info and not one.alias_info.is_write for one in results):
            run_on_host(name)
    _override("aten::copy_", _copy)
    for name in _SPARSE:
        op = attrgetter(name)(torch.ops.aten)
        _override(op.name(), partial(_on_copies, op), "SparseCUDA")


def _launch(device):
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    if status := library.fake_gpu_launch(device.index, stream):
        raise RuntimeError(f"CUDA error: {library.cudaGetErrorString(status).decode()}")


def _copy(target, source, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if target.numel() == 0:
            return target
        host = target if target.is_cpu else source if source.is_cpu else None
        if host is None:
            _launch(target.device)
        elif not non_blocking or (host is target and not host.is_pinned()):
            library.fake_gpu_wait()
        on_host(target).copy_(on_host(source))
    return target


def _on_copies(op, first, *others, **options):
    """A sparse tensor has no bytes of its own to view."""
    if any(one.device != first.device for one in others):
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device")
    result = op(first.cpu(), *(one.cpu() for one in others), **options).to(first.device)
    return first.copy_(result) if op._schema.is_mutable else result


def _leaves(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        else:
            yield value


def _map(function, value):
    if type(value) in (list, tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value)


class _HostKernel:
    def __init__(self, name):
        self.namespace, _, short = name.partition("::")
        self.name, _, self.overload = short.partition(".")
        self.substitute = _SUBSTITUTES.get(short)
        self.op = None  # Looking all of them up would take a second.

    def __call__(self, *args, **kwargs):
        if self.op is None:
            packet = getattr(getattr(torch.ops, self.namespace), self.name)
            self.op = getattr(packet, self.overload or "default")
        with torch._C.DisableTorchFunction():
            leaves = list(_leaves((*args, *kwargs.values())))
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
            device = self._device(tensors, kwargs.get("device"))
            _launch(device)
            if self._host_needs_values(tensors):
                library.fake_gpu_wait()
            if torch.Tag.nondeterministic_seeded not in self.op.tags:
                return self._run(device, args, kwargs)
            given = next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), None)
            with _drawing_from(given or torch.cuda.default_generators[device.index]):
                return self._run(device, args, kwargs)

    def _device(self, tensors, named):
        devices = [tensor.device for tensor in tensors if tensor.is_cuda]
        if not devices:
            return torch.device("cuda", torch.cuda._get_device_index(named, optional=True))
        # Indices may be on the CPU, each tensor of a list may have its own device, and a CPU
        # tensor without dimensions counts as a number.
        if self.name in _INDEXING or self.name.startswith("_foreach"):
            tensors = tensors[:1]
        for tensor in tensors:
            if tensor.device != devices[0] and (tensor.is_cuda or tensor.dim() > 0):
                raise RuntimeError(
                    f"{self.op}: Expected all tensors to be on the same device, but found at least "
                    f"two devices, {devices[0]} and {tensor.device}!"
                )
        return devices[0]

    def _host_needs_values(self, tensors):
        if self.name in _INDEXING:
            return any(one.dtype == torch.bool or (one.is_cpu and one.dim()) for one in tensors[1:])
        return any(
            tag in self.op.tags
            for tag in (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
        )

    def _with_tensors_for_numbers(self, args):
        """A number that C++ wrapped in a tensor arrives bare, and few ops take it back so."""
        if torch._C._should_allow_numbers_as_tensors(self.name):
            return args
        like = next((one for one in args if isinstance(one, torch.Tensor)), None)
        return [
            torch.tensor(value, dtype=torch.result_type(on_host(like), value), device=_CPU)
            if isinstance(value, int | float) and isinstance(declared.type, torch.TensorType)
            else value
            for value, declared in zip(args, self.op._schema.arguments, strict=False)
        ]

    def _run(self, device, args, kwargs):
        originals = {}

        def down(value):
            if isinstance(value, torch.Tensor):
                view = on_host(value)
                originals[id(view)] = value, view
                return view
            if isinstance(value, torch.Generator):
                return None
            if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
                return nccl.on_host(value)
            return _CPU if isinstance(value, torch.device) else value

        def up(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) in originals:
                return originals[id(value)][0]
            if value.is_sparse:
                return value.to(device)
            result = torch.empty_like(value, device=device)
            on_host(result).copy_(value)
            return result

        args = self._with_tensors_for_numbers(args)
        args, kwargs = _map(down, args), {key: _map(down, kwargs[key]) for key in kwargs}
        results = (self.substitute or self.op)(*args, **kwargs)
        for original, view in originals.values():
            if view.shape != original.shape:  # The op has resized an `out` argument.
                on_host(original.resize_(view.shape)).copy_(view.clone())
        return _map(up, results)


@contextmanager
def _drawing_from(generator):
    """Lends the CPU's generator a state made from a CUDA generator's, and advances that one."""
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    with _drawing:
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
        try:
            yield
        finally:
            torch.default_generator.set_state(before)
