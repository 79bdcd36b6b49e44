"""Every private name of PyTorch that tierflow uses, each with why no public one serves.

A new PyTorch may change any of them. The dispatcher's own operators, such as `aten._to_copy`, are
not here: they are what `__torch_dispatch__` is called with, and stand in the tables of `_tensor`.
"""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch.utils import _foreach_utils, _python_dispatch, _pytree

Tensor = torch.Tensor
Function = TypeVar("Function", bound=Callable[..., Any])
_C: Any = torch._C

# `torch.compiler.disable` does the same as these, but imports the compiler, which takes seconds.

_frames = _C._dynamo.eval_frame


def untraced(function: Function, *, with_callees: bool = True) -> Function:
    """`torch.compile` runs it as it is and, `with_callees`, all that it calls."""
    actions = _frames._FrameAction
    callees = actions.SKIP if with_callees else actions.DEFAULT
    strategy = _frames._FrameExecStrategy(actions.SKIP, callees)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = True
    return function


def untraced_itself(function: Function) -> Function:
    return untraced(function, with_callees=False)


# Not None while a function that `torch.compile` has wrapped is running.
compiler_callback: Callable[[], object] = _frames.get_eval_frame_callback
# Gives the one before. `torch.utils.checkpoint` switches the compiler off for all inside it.
set_compiler_callback: Callable[[object], object] = _frames.set_eval_frame
# Not None while the compiler is at work. In 2.11, `is_compiling` is true only in traced code.
compilation: Callable[[], object] = torch._guards.CompileContext.try_get

# Tensor subclasses

# The documented way for a subclass to work through `__torch_dispatch__` alone.
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
# `isinstance(tensor, Parameter)` is true of a subclass only if it has this attribute.
PARAMETER_MARK = "_is_param"
# Clipping takes its gradients in one op only if their class is listed, and nothing registers one.
FOREACH_TYPES: list[type] = _foreach_utils._foreach_supported_types  # type: ignore[assignment]


def without_storage(
    kind: Any,
    shape: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
    refusal: str,
) -> Any:
    """Only this constructor gives a device and no memory. C++ that wants the address raises."""
    tensor = Tensor._make_wrapper_subclass(kind, shape, stride, offset, dtype=dtype, device=device)
    _C._set_storage_data_ptr_access_error_msg(_C.TensorBase.untyped_storage(tensor)._cdata, refusal)
    return tensor


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors` drops attributes and hooks, and refuses weakly held tensors."""
    _C._swap_tensor_impl(tensor, other)
    # Assigning a table of hooks attaches it to the new contents.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


# The same for a moment: hooks, the gradient and the version stay with the contents.
swap_bare: Callable[[Tensor, Tensor], None] = _C._swap_tensor_impl


def gradient_hooks(tensor: Tensor) -> dict[Any, Any]:
    """Post-accumulate hooks can be registered, but not listed."""
    return tensor._post_accumulate_grad_hooks or {}


def tensor_hooks(tensor: Tensor) -> dict[Any, Any]:
    """Nor can those of `register_hook`."""
    return tensor._backward_hooks or {}


# What a tensor does not say in public


def is_held_by_cpp(tensor: Tensor, known: int = 0) -> bool:
    """Whether a graph or a view refers to it, beside `known` references from C++."""
    return bool(tensor._use_count() > 1 + known)


def _names_of_gradient(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.grad)


def _names_of_unheld_gradient() -> int:
    """What the count includes differs among versions of Python and PyTorch."""
    tensor = torch.zeros(1, device="cpu")
    tensor.grad = torch.zeros_like(tensor)
    return _names_of_gradient(tensor)


_UNHELD = _names_of_unheld_gradient()


def gradient_has_other_names(tensor: Tensor) -> bool:
    """Whether Python code holds the object that is `tensor.grad`. The caller must not."""
    return _names_of_gradient(tensor) > _UNHELD


def gradient_is_shared(tensor: Tensor) -> bool:
    """Whether another tensor lies in the gradient's storage, or has it as its gradient too."""
    gradient = tensor.grad
    assert gradient is not None
    return is_held_by_cpp(gradient, known=1) or (
        gradient.layout == torch.strided and storage_users(gradient.untyped_storage()) > 1
    )


def writable_alias(tensor: Tensor) -> Tensor:
    """A plain tensor over the same memory, which keeps no other alive and can be written."""
    with torch.inference_mode(False), _C.DisableTorchFunctionSubclass():
        if not tensor.is_inference():
            return tensor.detach()
        place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in the storage. Python's reference counts miss those held by C++."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd makes zeros that have no memory, and look like any other tensor."""
    return tensor._is_zerotensor()


def version(tensor: Tensor) -> int:
    """The count of in-place writes can be raised in public, but not read."""
    return tensor._version


version_and_requires_grad = operator.attrgetter("_version", "requires_grad")


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, and nothing public tells their age."""
    return int(_C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def current_stream(gpu: int) -> int:
    """`torch.cuda.current_stream` takes as long as a small op, to make an object around it."""
    stream: int = _C._cuda_getCurrentRawStream(gpu)
    return stream


# Operators


def schema(op: Any) -> Any:
    """Only the schema says which arguments an op writes."""
    return op._schema


def is_composite(op: Any) -> bool:
    """Whether the op is only made of others. Nothing public lists an op's kernels."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(op.name(), "CompositeImplicitAutograd")) and not any(
        has_kernel(op.name(), key) for key in ("CPU", "CUDA")
    )


def composite_kernel(op: Any) -> Callable[..., Any]:
    """`op.decompose` prefers decompositions written in Python, which round differently."""
    return functools.partial(op._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


def has_autocast_rule(op: Any, kind: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{kind.upper()}"))


def has_cpp_autograd(op: Any) -> bool:
    """Whether it has an autograd kernel that `torch.library` did not register."""
    name = op.name()
    return any(
        _C._dispatch_has_kernel_for_dispatch_key(name, key)
        and f"{name.replace('::', '/')}/{key}" not in torch.library._impls
        for key in ("Autograd", "AutogradCPU", "AutogradCUDA")
    )


def _keys(*names: str) -> Any:
    sets = (_C.DispatchKeySet(_C._dispatch_key_parse(name)) for name in names)
    return functools.reduce(operator.or_, sets)


_LAZY_VIEW_KEYS = _keys("PythonTLSSnapshot", "Conjugate", "Negative", "ZeroTensor")


@contextmanager
def with_lazy_views() -> Iterator[list[str]]:
    """Inside `__torch_dispatch__`, switches on again what applies a lazy `conj` or negation.

    Gives the devices that had autocast when the outermost op began, and lets the next op count as
    outermost. `enable_reentrant_dispatch` would also bring autograd back.
    """
    on, off = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    with _C._RestorePythonTLSSnapshot():
        casting = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        with _C._ForceDispatchKeyGuard(on, off - _LAZY_VIEW_KEYS):
            yield casting


# The code of the frames in which Python calls an op of `torch.ops`.
OP_CALLS = torch._ops.OpOverload.__call__.__code__, torch._ops.OpOverloadPacket.__call__.__code__


def wrap_for_subclasses(wrappers: dict[Any, Callable[..., Any]]) -> Callable[[], None]:
    """An op's `wrapper(stock, keys, *args)` runs before autograd, and only for tensor subclasses.

    Returns what undoes it. No public key comes that early, and nothing public ends a library.
    """
    library, key = torch.library.Library("aten", "IMPL"), "PythonTLSSnapshot"
    for op, wrapper in wrappers.items():
        stock = torch.library.get_kernel(op, key).call_boxed
        library.impl(op, untraced(_bound(wrapper, stock)), key, with_keyset=True)
    return library._destroy


def _bound(function: Callable[..., Any], first: Any) -> Callable[..., Any]:
    return lambda *args, **options: function(first, *args, **options)


# Behind `sparse.mm`. It leaves out what backward reads, unless an operand requires a gradient.
ASKS_FOR_GRADIENTS = torch.ops.aten._sparse_mm_reduce_impl.default
# Behind `bilinear`.
TRILINEAR = torch.ops.aten._trilinear.default
# One call for many tensors. PyTorch documents both, under these names.
add_to_each = torch._foreach_add_
multiply_each = torch._foreach_mul_
# Walks the containers that PyTorch knows. `torch.utils.pytree` is not in every supported version.
map_tensors = _pytree.tree_map_only

# Autograd has no public notion of "this backward pass", of its end, or of the node that runs.

current_pass: Callable[[], int] = _C._current_graph_task_id  # -1 outside backward.
current_node: Callable[[], Any] = _C._current_autograd_node


def at_end_of_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Hooks for saved tensors can be set, but not asked for, so nothing public can add to another's.

saved_hooks_are_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks


def saved_hooks() -> tuple[Any, Any] | None:
    hooks: tuple[Any, Any] | None = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


# Modes, such as `with torch.device(...)`, are each thread's own, and nothing public lists them.


def modes() -> tuple[list[Any], list[Any]]:
    functions = torch.overrides._get_current_function_mode_stack()
    return functions, _python_dispatch._get_current_dispatch_mode_stack()


def within_modes(stacks: tuple[list[Any], list[Any]]) -> ExitStack:
    """Entering them would run their own set-up again."""
    leave = ExitStack()
    for owner, stack in zip((torch.overrides, _python_dispatch), stacks, strict=True):
        for mode in stack:
            owner._push_mode(mode)
            key = getattr(mode, "_mode_key", None)
            leave.callback(owner._pop_mode, *[key] * (key is not None))
    return leave


class KernelWatcher(_python_dispatch.TorchDispatchMode):
    """A mode that sees the ops which a kernel calls. Any other sees only the kernel's own op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # It would import the compiler. Use `untraced`.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # A kernel that is compiled stays so.

    def watch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs the op's CPU kernel, on plain tensors."""
        with within_modes(([], [self])):
            return op.redispatch(_C.DispatchKeySet(_C.DispatchKey.CPU), *args, **kwargs)


# Modules, optimizers and process groups


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """`named_parameters` skips a parameter's second name, and is slow for one module."""
    return module._parameters


MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


def module_hooks(module: torch.nn.Module) -> tuple[dict[Any, Any], ...]:
    """The forward hooks, and then the backward ones. They can be registered, but not listed."""
    forward = module._forward_pre_hooks, module._forward_hooks
    return *forward, module._backward_pre_hooks, module._backward_hooks


def global_module_hooks() -> list[Any]:
    """Nor can those that all modules have."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    tables = (getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)
    return [hook for table in tables for hook in table.values()]


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """`named_buffers` skips those that are None for now."""
    return module._buffers


def ignored_by_data_parallel(model: torch.nn.Module) -> set[str]:
    """The one way for a model to tell DistributedDataParallel that a buffer is each rank's own."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    """`named_children` skips a child's second name."""
    return module._modules


def customises_loading(module: torch.nn.Module) -> bool:
    """Whether its own code sees a state_dict that is loaded. Hooks can be set, but not listed."""
    stock = torch.nn.Module._load_from_state_dict
    return type(module)._load_from_state_dict is not stock or bool(
        module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    )


@untraced
def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """`torch.compile` wraps a model, and so prefixes its names. Nothing public unwraps it."""
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """FSDP leaves only these marks on the modules below the one that it wraps."""
    return bool(vars(module).get("_is_fsdp_managed_module")) or any(
        getattr(one, "_fsdp_flattened", False) for one in module.parameters(recurse=False)
    )


def leave_unscaling_to_the_scaler(optimizer: Any) -> None:
    """`fused=True` sets this, upon which `GradScaler` expects the optimizer to divide."""
    optimizer._step_supports_amp_scaling = False


def attach_step_hooks(optimizer: Any) -> None:
    """Only the constructor does this, and an optimizer that changes its class needs it again."""
    optimizer._patch_step_function()


_HOOK_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def hook_wrapper_in(step: Any) -> Any:
    """The function around an optimizer's `step` that runs its hooks, under any further wrappers."""
    while step is not None and getattr(step, "__code__", None) is not _HOOK_WRAPPER:
        step = getattr(step, "__wrapped__", None)
    return step


def step_inside(hook_wrapper: Any) -> Any:
    """The cell with the function that it calls. No hook can run in place of that function."""
    return hook_wrapper.__closure__[_HOOK_WRAPPER.co_freevars.index("func")]


def timeout_of(group: Any) -> timedelta:
    """A group's timeout can be given, but not read."""
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


# Memory for a while
#
# A block points a handle's storage at the window, and takes away the dispatch key that sends its
# ops to Python. PyTorch has no call for the second, and has calls for the first only after 2.11.
# FSDP's way, to resize the storage and copy, would copy every weight for every use. So these three
# words of PyTorch's objects are written directly. Their places are not assumed: they are searched
# for in objects of known content, and then tried out.

_FIRST_WORD = 8  # ctypes refuses to index from the null pointer.
_words: Any = ctypes.cast(_FIRST_WORD, ctypes.POINTER(ctypes.c_uint64))
own_storage: Callable[[Tensor], Any] = _C.TensorBase.untyped_storage
has_storage: Callable[[Tensor], bool] = _C._has_storage
stock_data: Any = Tensor.data
NO_TORCH_DISPATCH = _C._disabled_torch_dispatch_impl


class Switches:
    """Gives tensors that were made by `without_storage` memory, and takes it away again."""

    def __init__(self, kind: Any) -> None:
        """Raises LookupError if the layout of this PyTorch's objects is not understood."""
        cpu = torch.device("cpu")
        plain = torch.frombuffer(bytearray(8), dtype=torch.float32)
        tensor = Tensor._make_wrapper_subclass(kind, (2,), dtype=plain.dtype, device=cpu)
        storage = own_storage(tensor)
        keys, plain_keys = (_C._dispatch_keys(one).raw_repr() for one in (tensor, plain))
        self._keys, self._python = _word_with(tensor._cdata, 23, keys), keys ^ plain_keys
        self._address = _word_with(own_storage(plain)._cdata, 8, plain.data_ptr())

        refuse = _C._set_storage_data_ptr_access_error_msg
        self._flags, self._refusal = _flags_of(storage, lambda: refuse(storage._cdata, ""))
        # An op that enlarged the storage would crash. NumPy's arrays forbid that in the same way.
        growing = torch.zeros(2, device=cpu)
        place, resizable = _flags_of(own_storage(growing), growing.numpy)
        self._usable = ~(self._refusal | resizable * (place == self._flags))

        self.point(storage, plain.data_ptr())
        self.make_plain(tensor)
        try:
            works = _C._dispatch_keys(tensor).raw_repr() == plain_keys
            works = works and _C.TensorBase.data_ptr(tensor) == plain.data_ptr()
        except RuntimeError:
            works = False
        self.make_subclass(tensor)
        self.empty(storage)
        if not works or storage.resizable():
            raise LookupError("a storage cannot be pointed at other memory")

    def point(self, storage: Any, address: int) -> None:
        first = storage._cdata >> 3
        _words[first + self._address] = address
        _words[first + self._flags] &= self._usable

    def empty(self, storage: Any) -> None:
        """Any use of a tensor that lies in it then raises, where an empty storage would crash."""
        first = storage._cdata >> 3
        _words[first + self._flags] |= self._refusal
        _words[first + self._address] = 0

    def is_pointed(self, storage: Any) -> bool:
        return bool(_words[(storage._cdata >> 3) + self._address])

    def make_plain(self, tensor: Any) -> None:
        _words[(tensor._cdata >> 3) + self._keys] &= ~self._python

    def make_subclass(self, tensor: Any) -> None:
        _words[(tensor._cdata >> 3) + self._keys] |= self._python


def _read_words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _flags_of(storage: Any, change: Callable[[], object]) -> tuple[int, int]:
    """The place, as of `_word_with`, and the bits of the booleans that `change` flips."""
    before = _read_words(storage._cdata, 8)
    change()
    changes = [a ^ b for a, b in zip(before, _read_words(storage._cdata, 8), strict=True)]
    flags = [one for one in changes if one and not one & ~0x0101010101010101]
    return changes.index(flags[0]) - 1, flags[0]


def _word_with(address: int, count: int, value: int) -> int:
    """Its index in `_words`, less the object's address in words."""
    # It stops at the match, since the object's size differs between versions.
    for index in range(count):
        if _read_words(address + 8 * index, 1) == [value]:
            return index - 1
    raise LookupError("a field was not found")


# Around a module's call. Hooks would run inside what `torch.compile` traces, and not on Ctrl-C.
# `Module.compile` keeps its function in this attribute, which `__call__` prefers and copies drop.

AROUND = "_compiled_call_impl"
_NO_HOOK = -1
COMPILER = "torch._dynamo.eval_frame"  # It has the class in which `torch.compile` wraps a module.
plain_call: Callable[..., Any] = torch.nn.Module._call_impl
MODULE_CALL = torch.nn.Module._call_impl.__code__


@untraced
def call_of(module: torch.nn.Module) -> Any:
    return vars(module).get(AROUND)


@untraced
def set_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """`torch.compile` goes straight to `forward` unless it sees a sign of hooks, so it gets one."""
    attributes = vars(module)
    attributes[AROUND] = call
    if call is None:
        attributes.get("_forward_hooks_with_kwargs", {}).pop(_NO_HOOK, None)
    else:
        attributes.get("_forward_hooks_with_kwargs", {})[_NO_HOOK] = True


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """They can be registered, but not listed."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
