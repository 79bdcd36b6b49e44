"""Each quantised format on the GPU's own kernels, against its library's run without tierflow."""

import os
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import tierflow
from gpu_check.cases import DEVICE, SHRINK, TORCH_DEVICE, Figures, llama
from gpu_check.runner import DISK
from harness import adapters
from harness.case import MIB, Case, Shape


def _torchao(name: str, **options: Any) -> Any:
    return hf.TorchAoConfig(getattr(import_module("torchao.quantization"), name)(**options))


_FORMATS: dict[str, Callable[[], Any]] = {
    "nf4": lambda: hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    ),
    "fp4": lambda: hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16),
    "int8": lambda: hf.BitsAndBytesConfig(load_in_8bit=True),
    "torchao_int8": lambda: _torchao("Int8WeightOnlyConfig"),
    "torchao_int4": lambda: _torchao(
        "Int4WeightOnlyConfig", int4_packing_format="tile_packed_to_4d"
    ),
    "fp8": hf.FineGrainedFP8Config,
}


def _run(base: Any, case: Case, offloads: bool, trains: bool) -> list[torch.Tensor]:
    """PEFT takes no int4 weight of torchao, whose product has no backward either."""
    model = adapters.with_lora(base, case, init_lora_weights=False) if trains else base
    if offloads:
        tierflow.offload(model)
    ids = torch.arange(case.tokens, device=TORCH_DEVICE)[None]
    with torch.set_grad_enabled(trains):
        loss = model(input_ids=ids, labels=ids).loss
    if trains:
        loss.backward()
    gradients = (one.grad for one in model.parameters() if one.grad is not None)
    return [one.detach().to("cpu", copy=True) for one in (loss, *gradients)]


def measure() -> Figures:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    shape = Shape(*((2048, 4096, 16, 16, 16, 512) if SHRINK == 1 else (128, 256, 6, 4, 4, 64)))
    case = Case(shape, tokens=llama(1e9, 1, 256).tokens, recompute=True)
    settings: dict[str, Any] = {"device": DEVICE, "device_memory": 96 * MIB // SHRINK}
    cls, compared = hf.AutoModelForCausalLM, 0
    with tempfile.TemporaryDirectory(dir=DISK) as folder:
        adapters.write_base(case, Path(folder))
        for name, config in _FORMATS.items():
            trains = name != "torchao_int4"
            try:
                options = {"quantization_config": config(), "attn_implementation": "eager"}
                options["use_kernels"] = False  # Those would come from the Hub.
                base = cls.from_pretrained(folder, device_map=TORCH_DEVICE, **options)
                expected = _run(base, case, False, trains)
            except Exception as error:
                yield name, f"not compared, since it does not run here without tierflow: {error}"
                continue
            options["quantization_config"] = config()
            base = tierflow.from_pretrained(cls, folder, model_kwargs=options, **settings)
            torch.testing.assert_close(_run(base, case, True, trains), expected, rtol=0, atol=0)
            yield name, {"same_bits": True, "peak_bytes": tierflow.stats(base).peak_bytes}
            tierflow.close(base)
            compared += 1
    if compared == 0:
        raise AssertionError("no format could be compared; run scripts/gpu-check --prepare")
