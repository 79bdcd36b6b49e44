"""Small quantised Llamas with adapters, with and without tierflow."""

import pytest
import torch
import transformers as hf

import tierflow
from models import VOCABULARY, loss_of

LAYERS = 6
# The packed weights take over 400 KiB, and a window about a third of that.
BUDGETS = {"device_memory": "256KiB", "host_memory": "1MiB"}


def save_llama(folder, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": LAYERS}
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes | changes)
    hf.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="1MB")
    return folder


def bnb(**options):
    pytest.importorskip("bitsandbytes")
    if options.get("load_in_8bit"):
        return hf.BitsAndBytesConfig(**options)
    return hf.BitsAndBytesConfig(
        load_in_4bit=True, **{f"bnb_4bit_{name}": value for name, value in options.items()}
    )


def torchao_int8():
    return hf.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())


def torchao_int4():
    ao = pytest.importorskip("torchao.quantization")
    return hf.TorchAoConfig(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))


FORMATS = {
    "nf4": lambda: bnb(quant_type="nf4", use_double_quant=True),
    "fp4": lambda: bnb(quant_type="fp4"),
    "nf4 stored as bf16": lambda: bnb(quant_type="nf4", quant_storage=torch.bfloat16),
    "int8": lambda: bnb(load_in_8bit=True),
    "torchao int8": torchao_int8,
    "torchao int4": torchao_int4,
}


def load(folder, kind=None, settings=None, device="cpu", **options):
    """`kind` is None for a checkpoint that is to stay as it is."""
    options["use_kernels"] = False  # Or a GPU's run would fetch some from the Hub.
    if kind is not None:
        options["quantization_config"] = FORMATS[kind]()
    if settings is None:
        return hf.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)
    cls = hf.AutoModelForCausalLM
    return tierflow.from_pretrained(cls, folder, model_kwargs=options, **settings)


def with_adapters(model, recompute=False, **options):
    peft = pytest.importorskip("peft")
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=recompute)
    torch.manual_seed(1)
    options = {"r": 2, "target_modules": ["q_proj", "down_proj"]} | options
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).train()


def losses_and_gradients(model, passes=2):
    found = []
    for seed in range(passes):
        loss = loss_of(model, seed)
        loss.backward()
        trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
        found.append([loss.item(), {name: one.grad.cpu().clone() for name, one in trained.items()}])
        model.zero_grad()
    return found


def real_bytes(model):
    """Of the tensors in its state that are outside the tiers, but for small tables."""

    def leaves(tensor):
        if not hasattr(tensor, "__tensor_flatten__"):
            return [tensor]
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]

    return sum(
        leaf.nbytes
        for key, one in model.state_dict().items()
        for leaf in leaves(one)
        if type(leaf) is torch.Tensor and leaf.numel() > 16
        if not any(small in key for small in ("quant_map", "quant_state"))
    )
