"""What `Loader.state_dict()` holds, and the checks on loading it. States from every release must keep loading."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from loaderd.errors import LoaderError
from loaderd_client.sampling.plan import SamplerSignature

VERSION = 2
IDENTITY_FIELDS = "placement", "folders", "contents", "unordered_contents"  # version 1 has none of them
_ALLOWED = {"seed": range(2**64), "block_length": range(1, 2**40), "lane_blocks": range(1, 2**16)}


class StateError(LoaderError, ValueError):
    """A state does not belong to this loader."""


@dataclass(frozen=True)
class SavedState:
    """A loader's position, with what is needed to tell whether another loader can continue from it."""

    dataset: str  # its fingerprint
    samples: int
    order: str  # what the cursor counts in: "sequential", "shuffle", "blocks", "sampler", ..., with digests of weights
    seed: int
    block_length: int
    lane_blocks: int
    epoch: int
    cursor: int
    sampler_epoch: int
    sampler: str  # its settings
    sampler_length: int
    # From the dataset's Identity. Each is empty where it is not known, and is then not compared.
    placement: str = ""
    folders: str = ""
    contents: str = ""
    unordered_contents: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    def continued_from(self, saved: Mapping[str, Any]) -> SavedState:
        """Parse a saved state. Raises StateError unless a loader that is in this state can take it."""
        if not isinstance(saved, Mapping) or type(saved.get("version")) is not int:
            raise StateError(f"this is not what a Loader's state_dict() returns: {saved!r:.80}")
        if saved["version"] == 1:
            saved = {**saved, **dict.fromkeys(IDENTITY_FIELDS, "")}
        elif saved["version"] != VERSION:
            raise StateError(
                f"the state has format version {saved['version']}, and this loaderd reads up to {VERSION}. "
                "Upgrade loaderd."
            )
        for field in fields(self):
            value, allowed = saved.get(field.name), _ALLOWED.get(field.name, range(2**63))
            if type(value) is not type(getattr(self, field.name)) or (type(value) is int and value not in allowed):
                raise StateError(f"the state is damaged: its {field.name} is {value!r}")
        state = SavedState(**{field.name: saved[field.name] for field in fields(self)})
        if (state.dataset, state.samples) != (self.dataset, self.samples):
            raise StateError(f"the state belongs to another dataset{state._difference_from(self)}.")
        if _differ(state.placement, self.placement):
            raise StateError(
                "the state belongs to another dataset with the same file names: a pattern names another folder or "
                "attribute, or added datasets are in another order. Keep the patterns as they were, and change root= "
                "if the data has moved."
            )
        if _differ(state.contents, self.contents) and state.unordered_contents == self.unordered_contents:
            raise StateError("the state belongs to another dataset: the added datasets are in another order.")
        if _differ(state.folders, self.folders) and _differ(state.contents, self.contents):
            raise StateError(
                "the state belongs to another dataset with the same file names: an absolute path or an added "
                "dataset's root leads to another folder, whose files hold other bytes. Move or change data, not both."
            )
        if state.order != self.order:
            raise StateError(
                f"the state is a position in the order '{state.order}', but this loader's is '{self.order}'. "
                "Build the loader as the saved one was, or start an epoch afresh with set_epoch."
            )
        return state

    def check_sampler(self, signature: SamplerSignature) -> None:
        """Refuse another sampler inside an epoch, where the saved count of draws would skip or repeat samples."""
        is_as_long = abs(self.sampler_length - signature.length) <= signature.is_sharded
        if self.cursor and not (is_as_long and self.sampler == signature.settings):
            saved = _sampler_text(self.sampler, self.sampler_length)
            own = _sampler_text(signature.settings, signature.length)
            raise StateError(
                f"the state was saved inside an epoch of another sampler ({saved}) than this loader's ({own}), "
                "so samples would be lost or doubled. "
                "Build the sampler as the saved one was, or start an epoch afresh with set_epoch."
            )

    def _difference_from(self, other: SavedState) -> str:
        remedy = "Files, fields, the selection or the packing differ"
        if self.dataset == other.dataset and self.placement:  # one fingerprint, so only a mixture's size can differ
            return f": a mixture with size={self.samples:,}, not {other.samples:,}"
        if self.samples == other.samples != 0:
            return f" with as many samples: {self.dataset}, not {other.dataset}. {remedy}"
        saved, own = (one.dataset + f" with {one.samples:,} samples" * bool(one.samples) for one in (self, other))
        return f": {saved}, not {own}" + f". {remedy}" * bool(self.samples and other.samples)


def _differ(saved: str, own: str) -> bool:
    return bool(saved and own) and saved != own


def _sampler_text(settings: str, length: int) -> str:
    return ", ".join(filter(None, [settings, f"length {length:,}" if length else "no length"]))
