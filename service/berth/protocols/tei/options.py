"""What `berth tei` tells TEI's routes. Every command imports this module."""

from dataclasses import dataclass

from berth.repository.layout import Reference


@dataclass(frozen=True)
class RouterOptions:
    """The flags of TEI's router that shape its answers, and the models that were exported."""

    name: str
    """The model's name in the repository."""
    unpooled: Reference | None
    """The version that answers `/embed_all`."""
    is_classifier: bool
    served_model_name: str
    max_concurrent_requests: int
    max_client_batch_size: int
    auto_truncate: bool
    default_prompt: str
