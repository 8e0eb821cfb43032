"""The layer of each op. Where JAX has no scope, as with nnx, that comes from the parameters."""

from os.path import commonprefix

from nanhunt.jax.capture.analysis.interface import StepInterface
from nanhunt.jax.core.program import Op, Var

# Equinox names a scope after the class, which is the same in every layer.
_CLASS_SCOPE = "eqx.nn."


def find_scopes(interface: StepInterface) -> dict[Op, str]:
    layers = {x.var: x.name.rpartition(".")[0] for x in interface.inputs if x.role == "parameter"}
    scopes = {}
    for op in interface.flow.steps:
        scopes[op] = op.source.scope or next((layers[x] for x in op.inputs if x in layers), "")
    for op, layer in _attention_ops(interface, layers).items():
        if layer and (not scopes[op] or scopes[op].startswith(_CLASS_SCOPE)):
            scopes[op] = layer
    return scopes


def _attention_ops(interface: StepInterface, weights: dict[Var, str]) -> dict[Op, str]:
    """The layers of the ops from an attention's product of queries and keys to that with the
    values. They read no parameter, so they get the layer that the two factors have in common.
    """
    weights, found = dict(weights), {}
    # The layer that each activation comes from, and the same for the scores of an attention.
    activations: dict[Var, str] = {}
    scores: dict[Var, str] = {}
    for op in (op for op in interface.flow.steps if op.phase == "forward"):
        read = [origin for var in op.inputs for origin in interface.flow.passed_from(var)]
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
            # The scores end at the product with the values. One op may hold both products.
            if products == (0 if open_ else 1):
                scores.update(dict.fromkeys(op.outputs, found[op]))
    return found


def _shared(layers: list[str]) -> str:
    return ".".join(commonprefix([layer.split(".") for layer in layers]))
