"""The text that an embedding model puts before each input."""

from typing import Annotated

from pydantic import Field

from berth.errors import InvalidRequestError, clip
from berth.repository.manifest import Manifest, Vectors
from berth.tasks.base import Request, Text

_NONE = Vectors()


class PromptedRequest(Request):
    prompt_name: Text | None = Field(
        None, description="One of the model's prompts; its default prompt if left out."
    )
    prompt: Annotated[str, Field(max_length=2000)] | None = Field(
        None, description="Text to put before each input, in place of the model's prompts."
    )

    def check_prompt(self, manifest: Manifest) -> None:
        prompts = (manifest.vectors or _NONE).prompts
        if self.prompt_name is not None and self.prompt is not None:
            raise InvalidRequestError("give it or prompt_name, not both", field="prompt")
        if self.prompt_name not in (None, *prompts):
            raise InvalidRequestError(
                f"the model has no prompt {clip(str(self.prompt_name))!r}. "
                f"Prompts: {', '.join(prompts) or 'none'}.",
                field="prompt_name",
            )

    def prompt_for(self, manifest: Manifest) -> str:
        if self.prompt is not None:
            return self.prompt
        vectors = manifest.vectors or _NONE
        return vectors.prompts.get(self.prompt_name or vectors.default_prompt, "")
