"""The facts about a GPU that plans depend on."""

from dataclasses import dataclass

# An H100's under load. The models of all cards count in its cycles.
CYCLES_PER_SECOND = 1.75e9


@dataclass(frozen=True)
class Card:
    name: str
    architecture: int
    """90 for sm_90."""
    multiprocessors: int
    shared_bytes: int
    """The most that one block may use."""
    cores: tuple[str, ...]
    """What may convolve. "direct" also serves whatever the others cannot, listed or not."""
    largest_cluster: int = 8
    """Of blocks, where there is "wgmma". A part of a card can only count on pairs."""
    starts_early: bool = True
    """Whether, with "wgmma", its driver can start a kernel before the one that it follows ends."""

    @property
    def has_tensor_cores(self) -> bool:
        return "wgmma" in self.cores or "mma" in self.cores

    @classmethod
    def of(cls, name: str, architecture: int, multiprocessors: int, shared_bytes: int) -> "Card":
        tensor_core = "wgmma" if architecture == 90 else "mma"
        cores = (tensor_core,) * (architecture >= 80) + ("sliding", "direct")
        return cls(name, architecture, multiprocessors, shared_bytes, cores)


H100 = Card.of("H100", 90, 132, 232_448)
