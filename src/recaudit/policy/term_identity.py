"""Identify custom terms by the computation that they trace to, not by their source code.

Closures, globals, helper modules, data files and environment variables all end up in the traced
program as operations or constants, so its hash covers whatever the values depend on.
"""

import hashlib
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from recaudit.policy.terms import Reading, TermFunction
from recaudit.robot.robot import Robot

_EMBEDDING_OPTION = "jax_embedded_constants_max_bytes"
_OPAQUE = "opaque"
_EXTERNAL_CALL = re.compile(r"custom_call @(?!lapack_|mhlo\.|Sharding\b)")
"""A host callback or foreign function, whose behaviour the program text does not contain."""


def hash_terms(functions: Sequence[TermFunction], robot: Robot) -> str:
    """Hash the program of `functions`. For an opaque program, no two calls return the same."""

    def compute_terms(reading: Reading) -> list[jax.Array]:
        return [function(reading) for function in functions]

    action_shape = robot.action_history, len(robot.driven)
    shapes = (robot.model.nq,), (robot.model.nv,), (robot.command_count,), action_shape, ()
    reading = Reading(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return hash_program(compute_terms, reading)


def hash_program(function: Callable[[Any], Any], example: Any) -> str:
    """Hash the program that `function` traces to for the pytree `example`."""
    # By default, large constants become arguments, and their values are absent from the text.
    max_bytes = jax.config.values[_EMBEDDING_OPTION]
    jax.config.update(_EMBEDDING_OPTION, -1)
    try:
        traced = jax.jit(function, keep_unused=True).trace(example)
        # One platform for all machines, so that shards on different devices agree.
        program = traced.lower(lowering_platforms=("cpu",)).as_text()
    finally:
        jax.config.update(_EMBEDDING_OPTION, max_bytes)
    # Any further argument is state that the text omits, such as a mutable `jax.Ref`.
    arguments = program.partition("@main(")[2].partition("\n")[0].count("%arg")
    if _EXTERNAL_CALL.search(program) or arguments != len(jax.tree.leaves(example)):
        return f"{_OPAQUE}.{uuid.uuid4().hex[:16]}"
    return hashlib.sha256(program.encode()).hexdigest()[:16]


def strip_nonce(identity: str) -> str:
    """Return a `Policy.identity` without the random suffix that an opaque term adds."""
    return identity.partition(".")[0]


def have_different_terms(identity: str, other_identity: str) -> bool:
    """Return whether two `Policy.identity` values both hash custom terms, and differently."""
    hashes = {strip_nonce(each).partition("-")[2] for each in (identity, other_identity)}
    return len(hashes - {""}) > 1
