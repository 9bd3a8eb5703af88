"""Names for the types that pass between layers."""

from typing import Any

import jax
import optax

Array = jax.Array
Key = jax.Array
Tree = Any
Params = Any
Scalar = float | jax.Array
Metrics = dict[str, Any]
Method = optax.GradientTransformationExtraArgs
