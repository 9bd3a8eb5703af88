"""One decoder for Llama, SmolLM2, Qwen2 and Qwen3. It reads one sequence; `vmap` does the batching."""

import dataclasses
import math
import pathlib
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from regrew.core import devices
from regrew.core.parts import static
from regrew.core.types import Array, Key
from regrew.lm.architecture import EMBEDDING, HEAD, LAYERS, Architecture
from regrew.lm.network import TunableModel, Weights

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
_KEPT = "linear"  # what a gradient keeps of a layer; the cheap rest is recomputed


class Entries(NamedTuple):
    """Keys and values, each (layers, heads, time, size), or one layer's."""

    keys: Array
    values: Array


class Cache(NamedTuple):
    """The prompt's entries are apart from the answer's, so that under `vmap` its answers share them."""

    prompt: Entries
    mask: Array
    answer: Entries
    filled: Array


class Decoder(TunableModel):
    """Activations are float32. Layers are stacked, so that one is compiled.

    Attributes:
        weights: The frozen weights. A bfloat16 matrix is held as its bits, in uint16: on a CPU, XLA would
            convert a whole bfloat16 stack to float32 in order to slice it.
        change: Adapters, differences from the weights, or nothing.
        architecture: The sizes.
        mesh: The devices that the weights are split over, or None.
        half: Products with the weights take bfloat16 factors; otherwise each layer's are widened as it is read.
        reverse: It is about to be differentiated in reverse mode.
    """

    weights: Weights
    change: Weights
    architecture: Architecture = static()
    mesh: Mesh | None = static()
    half: bool = static()
    reverse: bool = static(default=False)
    packs = True

    @staticmethod
    def of(weights: Weights, architecture: Architecture, mesh: Mesh | None) -> Decoder:
        return Decoder(weights, {}, architecture, mesh, weights[EMBEDDING].dtype == jnp.uint16 and _has_bfloat16())

    def init(self, key: Key, lora: int | None) -> Weights:
        if lora is None:
            return {name: jnp.zeros_like(weight, jnp.float32) for name, weight in self.weights.items()}
        adapters, linear = {}, sorted(name for name in self.weights if name.endswith("proj.weight"))
        for name, own in zip(linear, jax.random.split(key, len(linear)), strict=True):
            (layers, outputs, inputs), stem = self.weights[name].shape, name.removesuffix(".weight")
            adapters[stem + _DOWN] = jax.random.uniform(own, (layers, lora, inputs), jnp.float32, -1, 1) * inputs**-0.5
            adapters[stem + _UP] = jnp.zeros((layers, outputs, lora), jnp.float32)
        return adapters

    def tuned(self, params: Weights) -> Self:
        return dataclasses.replace(self, change=params)

    def is_changed_by(self, params: Weights) -> Array:
        return super().is_changed_by({name: leaf for name, leaf in params.items() if not name.endswith(_DOWN)})

    def learning_rate(self, lora: int | None) -> float:
        """Adam moves every entry by about its rate, so an output moves by that times the width."""
        return (0.007 if lora is None else 0.6 * math.sqrt(8 / lora)) / self.weights[EMBEDDING].shape[1]

    def prepared(self, lora: int | None) -> Self:
        """A small difference would be lost if its sum with the weight were rounded to bfloat16."""
        return dataclasses.replace(self, half=False) if lora is None else self

    def for_gradient(self) -> Self:
        return dataclasses.replace(self, reverse=True)

    def for_sampling(self) -> Self:
        if EMBEDDING not in self.change:
            return self
        return dataclasses.replace(self, weights={name: self.merged(name) for name in self.weights}, change={})

    def merged(self, name: str) -> Array:
        """Returns a weight with its change added in, in float32."""
        weight, stem = self._weight(name).astype(jnp.float32), name.removesuffix(".weight")
        if stem + _UP not in self.change:
            return weight
        return weight + jnp.matmul(self.change[stem + _UP], self.change[stem + _DOWN], precision="highest")

    def prefill(self, tokens: Array, mask: Array, room: int) -> Cache:
        visible = (jnp.tri(len(tokens), dtype=bool) & mask) | jnp.eye(len(tokens), dtype=bool)
        layers, heads, size = self.architecture.layers, self.architecture.key_heads, self.architecture.head_size

        def empty(time: int) -> Entries:
            return Entries(*(jnp.zeros((layers, heads, time, size), jnp.float32) for _ in range(2)))

        prompt = self._layers(tokens, jnp.cumsum(mask) - 1, visible)[1] if len(tokens) else empty(0)
        return Cache(prompt, mask, empty(room), jnp.int32(0))

    def extend(self, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
        positions = cache.mask.sum() + cache.filled + jnp.arange(len(tokens))
        hidden, new = self._layers(tokens, positions, jnp.tri(len(tokens), dtype=bool), cache)
        answer = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, cache.filled, 2), cache.answer, new
        )
        return self._head(hidden), cache._replace(answer=answer, filled=cache.filled + len(tokens))

    def logits(self, cache: Cache, tokens: Array, positions: Array) -> Array:
        behind = jnp.arange(len(tokens))[:, None] - jnp.arange(len(tokens))
        visible = (behind >= 0) & (behind <= positions[:, None])
        return self._head(self._layers(tokens, cache.mask.sum() + positions, visible, cache)[0])

    def _layers(
        self, tokens: Array, positions: Array, visible: Array, cache: Cache | None = None
    ) -> tuple[Array, Entries]:
        """Returns the last layer's output and the new entries. `visible[i, j]` says that token i sees token j."""
        angles = positions[:, None].astype(jnp.float32) * jnp.array(self.architecture.frequencies, jnp.float32)
        rotation = jnp.cos(angles), jnp.sin(angles)

        def advance(x: Array, inputs: tuple[Array, Decoder, Entries | None]) -> tuple[Array, Entries]:
            index, layer, prompt = inputs
            earlier = []
            if cache is not None:
                # Indexed, since a scan over an array that is mapped would transpose all of it for every token.
                answer = Entries(cache.answer.keys[index], cache.answer.values[index])
                earlier = [(prompt, cache.mask), (answer, jnp.arange(answer.keys.shape[1]) < cache.filled)]
            attended, entries = layer._attention(layer._norm("input_layernorm", x), rotation, visible, earlier)
            x = x + self._whole(attended)
            return x + self._whole(layer._mlp(layer._norm("post_attention_layernorm", x))), entries

        if self.reverse:
            fits = self._activation_bytes(len(tokens)) < devices.available_memory() / 8
            policy = jax.checkpoint_policies.save_only_these_names(*[_KEPT] * fits)
            advance = jax.checkpoint(advance, prevent_cse=False, policy=policy)  # pyright: ignore
        stacked = dataclasses.replace(self, weights=_of_layers(self.weights), change=_of_layers(self.change))
        inputs = jnp.arange(self.architecture.layers), stacked, None if cache is None else cache.prompt
        return jax.lax.scan(advance, self._whole(self._weight(EMBEDDING, tokens).astype(jnp.float32)), inputs)

    def _attention(
        self, x: Array, rotation: tuple[Array, Array], visible: Array, earlier: list[tuple[Any, Array]]
    ) -> tuple[Array, Entries]:
        size = self.architecture.head_size

        def uncut(y: Array) -> Array:  # the devices share out the heads, if they can do so evenly
            return self._whole(y) if self.mesh is not None and self.architecture.key_heads % self.mesh.size else y

        def heads(letter: str) -> Array:  # (heads, time, size)
            y = uncut(self._linear(f"self_attn.{letter}_proj", x)).reshape(len(x), -1, size).swapaxes(0, 1)
            return self._norm(f"self_attn.{letter}_norm", y) if f"self_attn.{letter}_norm.weight" in self.weights else y

        new = Entries(_rotated(heads("k"), *rotation), heads("v"))
        queries = _rotated(heads("q"), *rotation).reshape(len(new.keys), -1, len(x), size) * size**-0.5
        sources = [(entries, seen) for entries, seen in (*earlier, (new, visible)) if seen.size]
        scores = [jnp.where(seen, self._dot("hgtd,hsd->hgts", queries, e.keys), -jnp.inf) for e, seen in sources]
        # One softmax over all the sources, without joining them, which would copy a prompt for each answer.
        top = jax.lax.stop_gradient(jnp.stack([score.max(-1, keepdims=True) for score in scores]).max(0))
        shares = [jnp.exp(score - top) for score in scores]
        mixed = sum(self._dot("hgts,hsd->hgtd", share, e.values) for share, (e, _) in zip(shares, sources, strict=True))
        mixed = jnp.divide(mixed, sum(share.sum(-1, keepdims=True) for share in shares))
        return self._linear("self_attn.o_proj", uncut(mixed.transpose(2, 0, 1, 3).reshape(len(x), -1))), new

    def _mlp(self, x: Array) -> Array:
        gated = jax.nn.silu(self._linear("mlp.gate_proj", x)) * self._linear("mlp.up_proj", x)
        return self._linear("mlp.down_proj", gated)

    def _head(self, x: Array) -> Array:
        return self._product(self._norm("norm", x), HEAD if HEAD in self.weights else EMBEDDING)

    def _norm(self, name: str, x: Array) -> Array:
        scale = jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.architecture.epsilon)
        return x * scale * self._weight(f"{name}.weight")

    def _linear(self, name: str, x: Array) -> Array:
        y = self._product(x, f"{name}.weight")
        if name + _UP in self.change:
            y += self._dot("tr,or->to", self._dot("ti,ri->tr", x, self.change[name + _DOWN]), self.change[name + _UP])
        return checkpoint_name(y + self._weight(f"{name}.bias") if f"{name}.bias" in self.weights else y, _KEPT)

    def _product(self, x: Array, name: str) -> Array:
        if not self.half:
            return self._dot("ti,oi->to", x, self._weight(name))
        return (_half_product if self.reverse else _half_dot)(x, self._weight(name))

    def _dot(self, formula: str, first: Array, second: Array) -> Array:
        """An accelerator's default keeps three digits of each factor, which is all that bfloat16 weights have."""
        rough = any(weight.dtype == jnp.uint16 for weight in self.weights.values())
        return jnp.einsum(formula, first, second, precision=None if rough else "highest")

    def _weight(self, name: str, rows: Any = ...) -> Array:
        weight = self.weights[name][rows]
        weight = weight.view(jnp.bfloat16) if weight.dtype == jnp.uint16 else weight
        return weight + self.change[name][rows] if name in self.change else weight

    def _whole(self, x: Array) -> Array:
        """Gives every device all of `x`. Left to itself, XLA may split activations in ways that it must then undo."""
        if self.mesh is None or jax.sharding.get_abstract_mesh().manual_axes:
            return x
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec()))

    def _activation_bytes(self, tokens: int) -> int:
        """Returns about what a gradient keeps for these tokens, unless it recomputes each layer whole."""
        layers, inner, width = self.weights[LAYERS + "mlp.up_proj.weight"].shape
        return 4 * layers * tokens * (2 * inner + 4 * width)


def _has_bfloat16() -> bool:
    """Says whether the device multiplies in bfloat16. A CPU that only emulates it is faster in float32."""
    features = pathlib.Path("/proc/cpuinfo")
    return not devices.on_cpu() or (features.exists() and "_bf16" in features.read_text(encoding="utf-8"))


def _half_dot(x: Array, weight: Array, axis: int = 1) -> Array:
    dimensions = ((1,), (axis,)), ((), ())
    return jax.lax.dot_general(x.astype(weight.dtype), weight, dimensions, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _half_product(x: Array, frozen: Array) -> Array:
    """`_half_dot`, whose gradient takes bfloat16 factors too. JAX's own would convert the weight to float32."""
    return _half_dot(x, frozen)


_half_product.defvjp(
    lambda x, frozen: (_half_dot(x, frozen), frozen), lambda frozen, slope: (_half_dot(slope, frozen, 0), None)
)


def _of_layers(weights: Weights) -> Weights:
    return {name.removeprefix(LAYERS): weight for name, weight in weights.items() if name.startswith(LAYERS)}


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
