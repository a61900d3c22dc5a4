"""The state shared by all format readers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx

from recaudit.importer.draft import Draft, Rank
from recaudit.importer.scene_info import ORDERS, SceneInfo
from recaudit.importer.settings import InputFiles
from recaudit.networks.network import Network

REQUIRED = {
    "timing.control_s": "seconds between two calls of the network, often 0.02.",
    "action.scale": "radians of joint target per unit of output, often 0.25 or 0.5.",
    "commands.forward": "the forward speeds of training in m/s, such as [-1, 1].",
    "joints.names": f"the joints in the policy's order, or one of {', '.join(ORDERS)}.",
}
"""The keys that no scene can supply, with their meanings."""


@dataclass(frozen=True)
class Context:
    """The draft, the scene, the network and the input files of one import."""

    draft: Draft
    scene: SceneInfo
    model: onnx.ModelProto
    files: InputFiles

    @cached_property
    def network(self) -> Network:
        ports = self.draft.get("network.input"), self.draft.get("network.output")
        return Network(self.model, *ports, state=self.draft.get_table("network.state"))

    @property
    def joints(self) -> list[str]:
        """Return the policy's joints in policy order, or an empty list if they are unknown."""
        names = self.draft.get("joints.names")
        if isinstance(names, str):
            return self.scene.order_joints(names)
        return [self.scene.resolve_joint(name) for name in names or ()]

    @property
    def driven(self) -> list[str]:
        """Return the joints in the order of the network's outputs."""
        return self.draft.get("action.joints") or self.joints

    @property
    def controlled(self) -> list[str]:
        """Return the policy's joints, then the other joints, which hold their default pose."""
        others = [] if self.is_complete else self.scene.controllable
        return list(dict.fromkeys([*self.joints, *others]))

    @property
    def is_complete(self) -> bool:
        """Return whether the user gave a complete `policy.toml`, which is imported unchanged."""
        return all(self.draft.is_given(key) for key in ("format", "observation.terms", *REQUIRED))

    def assume_order(self, order: str, reason: str) -> list[str]:
        """Return the policy's joints, assuming `order` unless another source names them."""
        self.draft.assume(reason, {"joints.names": order})
        return self.joints

    def adopt_names(self, names: Sequence[str], origin: str, rank: Rank) -> dict[str, str]:
        """Record a file's joint names, and map each to the scene's name for that joint.

        Where the scene calls its joints something else, the user's `joints.names` renames them
        by position.
        """
        self.draft.record(origin, {"joints.names": list(names)}, rank)
        renamed = len(self.joints) == len(names) and not set(names) <= set(self.scene.joints)
        return dict(zip(names, self.joints if renamed else names, strict=True))
