"""The text that an embedding model puts before each input."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from berth.errors import InvalidRequestError, clip
from berth.repository.manifest import Manifest
from berth.repository.prompts import DOCUMENT, QUERY, chosen_prompt, prompt_of_type
from berth.tasks.base import Request, Text

LONGEST_PROMPT = 2000


class PromptedRequest(Request):
    input_type: Text | None = Field(
        None,
        description="`query` or `document`: use the model's prompt for that side of a search, "
        "and its Router's route, if it has them.",
    )
    prompt_name: Text | None = Field(
        None, description="The name of one of the model's prompts. Default: its default prompt."
    )
    prompt: Annotated[str, Field(max_length=LONGEST_PROMPT)] | None = Field(
        None, description="Text to put before each input, in place of the model's prompts."
    )

    def check_prompt(self, manifest: Manifest) -> None:
        prompts = manifest.all_prompts
        if self.prompt_name is not None and self.prompt is not None:
            raise InvalidRequestError("give prompt or prompt_name, not both", field="prompt")
        if self.prompt_name not in (None, *prompts):
            raise _no_prompt(str(self.prompt_name), prompts, "prompt_name")
        if self.input_type is None or not any(prompts.values()):
            return
        routes = manifest.vectors.routes if manifest.vectors else ()
        if self.input_type not in (*prompts, *routes, *QUERY, *DOCUMENT):
            raise _no_prompt(self.input_type, prompts, "input_type")
        if prompt_of_type(self.input_type, prompts) not in (None, self.prompt_for(manifest)):
            other = "prompt_name" if self.prompt is None else "prompt"
            raise InvalidRequestError(f"disagrees with {other}. Give one.", field="input_type")

    def prompt_for(self, manifest: Manifest) -> str:
        return chosen_prompt(manifest, vars(self))


def _no_prompt(name: str, prompts: Mapping[str, str], field: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the model has no prompt {clip(name)!r}. Prompts: {', '.join(prompts) or 'none'}.",
        field=field,
    )
