"""The layer of each op. Where JAX has no scope, as with nnx, that comes from the parameters."""

from os.path import commonprefix

from nanhunt.jax.capture.outline import Outline
from nanhunt.jax.core.program import Op, Var

# Equinox names a scope after the class, which is the same in every layer.
_CLASS_SCOPE = "eqx.nn."


def find_scopes(outline: Outline) -> dict[Op, str]:
    layers = {x.var: x.name.rpartition(".")[0] for x in outline.inputs if x.role == "parameter"}
    scopes = {}
    for op in outline.flow.steps:
        scopes[op] = op.source.scope or next((layers[x] for x in op.inputs if x in layers), "")
    for op, layer in _attention_ops(outline, layers).items():
        if layer and (not scopes[op] or scopes[op].startswith(_CLASS_SCOPE)):
            scopes[op] = layer
    return scopes


def _attention_ops(outline: Outline, weights: dict[Var, str]) -> dict[Op, str]:
    """The ops from a product of two activations to the next product. They read no parameter, so
    their layer is the one that holds the parameters behind both factors.
    """
    weights, found = dict(weights), {}
    # The layer that each activation comes from, and the same for the scores of an attention.
    activations: dict[Var, str] = {}
    scores: dict[Var, str] = {}
    for op in (op for op in outline.flow.steps if op.phase == "forward"):
        read = [origin for var in op.inputs for origin in outline.flow.origins(var)]
        own, given, open_ = (
            [x[var] for var in read if var in x] for x in (weights, activations, scores)
        )
        products = sum(eqn.name == "dot_general" for eqn in op.eqns)
        if own and len(own) >= len(op.inputs):
            weights.update(dict.fromkeys(op.outputs, own[0]))
        elif own or given:
            activations.update(dict.fromkeys(op.outputs, own[0] if own else _shared(given)))
        if open_ or (products and not own and len(given) > 1):
            found[op] = open_[0] if open_ else _shared(given)
            # They end at the product with the values, which one op may hold too.
            if products == (0 if open_ else 1):
                scores.update(dict.fromkeys(op.outputs, found[op]))
    return found


def _shared(layers: list[str]) -> str:
    return ".".join(commonprefix([layer.split(".") for layer in layers]))
