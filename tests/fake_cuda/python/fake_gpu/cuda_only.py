"""CPU versions of the ops, and the uses of ops, for which PyTorch has only a CUDA kernel."""

import torch

aten = torch.ops.aten


def _widening(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _narrowing(op):
    return lambda grad, output, dim, dtype: op(grad, output, dim, grad.dtype).to(dtype)


def _with_out_dtype(product):
    def multiply(*args, out=None, **options):
        result = product(*(one.float() for one in args[:-1]), **options).to(args[-1])
        return result if out is None else out.resize_(result.shape).copy_(result)

    return multiply


def _histc(x, bins=100, min=0, max=0):
    return aten.histc(x.double(), bins, min, max).to(x.dtype)


def _rms_norm_backward(*args):
    from torch._decomp import decomposition_table

    return decomposition_table[aten._fused_rms_norm_backward.default](*args)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(grad_hidden, grad_cell, cell, new_cell, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    squashed = new_cell.tanh()
    grad_hidden = torch.zeros_like(cell) if grad_hidden is None else grad_hidden
    total = _biased(grad_hidden * o * (1 - squashed**2), grad_cell)
    parts = (
        total * g * i * (1 - i),
        total * cell * f * (1 - f),
        total * i * (1 - g**2),
        grad_hidden * squashed * o * (1 - o),
    )
    grad_gates = torch.cat(parts, 1)
    return grad_gates, total * f, grad_gates.sum(0) if has_bias else None


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


def _gru_cell_backward(grad, saved, has_bias):
    r, z, n, hidden, hidden_n = saved.chunk(5, 1)
    grad_z = grad * (hidden - n) * z * (1 - z)
    grad_n = grad * (1 - z) * (1 - n**2)
    grad_r = grad_n * hidden_n * r * (1 - r)
    gates = torch.cat([grad_r, grad_z, grad_n], 1), torch.cat([grad_r, grad_z, grad_n * r], 1)
    return *gates, grad * z, *(one.sum(0) if has_bias else None for one in gates)


KERNELS = {
    "_softmax": _widening(aten._softmax),
    "_log_softmax": _widening(aten._log_softmax),
    "_softmax_backward_data": _narrowing(aten._softmax_backward_data),
    "_log_softmax_backward_data": _narrowing(aten._log_softmax_backward_data),
    **{
        f"{name}.{overload}": _with_out_dtype(getattr(torch, name))
        for name in ("mm", "addmm", "bmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
    "histc": _histc,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
