"""Recognizes a guardrail model (a classifier of texts as harmless or harmful) by its labels."""

import re

from berth.repository.manifest import Manifest
from berth.tasks.classification import Classification

_HARM = (
    "(toxic(ity)?|unsafe|harmful|offensive|abusive|hate(ful|speech)?|malicious|nsfw"
    "|(prompt)?injection|jailbreak)"
)
_HARMFUL = re.compile(_HARM)
_HARMLESS = re.compile(f"safe|benign|harmless|sfw|(no|non|not){_HARM}")


def harmful_labels(manifest: Manifest) -> list[str]:
    """The labels that a guardrail must look for in every passage. Empty for any other model."""
    if manifest.task != Classification.name or manifest.multi_label or len(manifest.labels) < 2:
        return []
    words = {label: re.sub(r"[\W_]", "", label.casefold()) for label in manifest.labels}
    others = [label for label, word in words.items() if not _HARMLESS.fullmatch(word)]
    if len(others) < len(words):
        return others
    # "neutral" or "legit" says nothing by itself, but does beside "toxic" or "injection".
    harmful = [label for label, word in words.items() if _HARMFUL.fullmatch(word)]
    return harmful if (len(harmful), len(words)) == (1, 2) else []
