"""The Llama family's sizes, and the names and shapes of its weights, from a Hugging Face configuration."""

from typing import Any, NamedTuple

import numpy as np

FAMILIES = ("llama", "qwen2", "qwen3")  # SmolLM2 is a Llama
EMBEDDING, HEAD, LAYERS = "embed_tokens.weight", "lm_head.weight", "layers."


class Architecture(NamedTuple):
    layers: int
    key_heads: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]  # of the rotary embedding

    @staticmethod
    def of(config: Any) -> Architecture:
        """Reads a `transformers` configuration, and refuses the options that the decoder lacks."""
        unsupported = {
            f"hidden_act={config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
            "sliding-window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
            "quantized weights": getattr(config, "quantization_config", None),
            "partial_rotary_factor": config.rope_parameters.get("partial_rotary_factor", 1) != 1,
        }
        for option in filter(unsupported.get, unsupported):
            raise ValueError(f"this checkpoint has {option}, which rg.lm does not support")
        layers, heads, size = config.num_hidden_layers, config.num_key_value_heads, _head_size(config)
        return Architecture(layers, heads, size, config.rms_norm_eps, _frequencies(config, size))


def shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Returns each weight's shape, as in a checkpoint, but with the layers stacked along a first axis."""
    width, inner, size = config.hidden_size, config.intermediate_size, _head_size(config)
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    qwen2, biased = config.model_type == "qwen2", getattr(config, "attention_bias", False)
    mlp_biased = config.model_type == "llama" and config.mlp_bias
    linear = {
        "self_attn.q_proj": (queries, width, biased or qwen2),
        "self_attn.k_proj": (keys, width, biased or qwen2),
        "self_attn.v_proj": (keys, width, biased or qwen2),
        "self_attn.o_proj": (width, queries, biased and not qwen2),
        "mlp.gate_proj": (inner, width, mlp_biased),
        "mlp.up_proj": (inner, width, mlp_biased),
        "mlp.down_proj": (width, inner, mlp_biased),
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
    }
    layer |= {f"{name}.weight": (outputs, inputs) for name, (outputs, inputs, _) in linear.items()}
    layer |= {f"{name}.bias": (outputs,) for name, (outputs, _, bias) in linear.items() if bias}
    if config.model_type == "qwen3":
        layer |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    found = {LAYERS + name: (config.num_hidden_layers, *shape) for name, shape in layer.items()}
    found |= {EMBEDDING: (config.vocab_size, width), "norm.weight": (width,)}
    return found if config.tie_word_embeddings else found | {HEAD: (config.vocab_size, width)}


def stored_names(name: str, layers: int) -> list[str]:
    """Returns the names that a weight has in a checkpoint: one for each layer, if it is stacked."""
    if name.startswith(LAYERS):
        return [f"model.layers.{layer}.{name.removeprefix(LAYERS)}" for layer in range(layers)]
    return [name if name == HEAD else f"model.{name}"]


def is_matrix(name: str) -> bool:
    return name in (EMBEDDING, HEAD) or name.endswith("proj.weight")


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _frequencies(config: Any, size: int) -> tuple[float, ...]:
    rope = config.rope_parameters
    kind, frequencies = rope["rope_type"], float(rope["rope_theta"]) ** (-np.arange(0, size, 2) / size)
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":  # slow rotations are slowed further, fast ones are kept, and those between are blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        frequencies *= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif kind != "default":
        raise ValueError(f"this checkpoint has rope_type={kind!r}; rg.lm supports 'default', 'linear' and 'llama3'")
    return tuple(frequencies.tolist())
