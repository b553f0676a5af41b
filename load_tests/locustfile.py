"""A mix of tasks and lengths for the models in model_repo/models.toml.

Every request has one plainly right answer, and any other counts as a failure.
"""

import random
from collections.abc import Callable
from urllib.parse import urlsplit

import grpc.experimental.gevent
import numpy as np
from locust import FastHttpUser, User, between, events, task
from tritonclient.grpc import InferenceServerClient, InferInput

grpc.experimental.gevent.init_gevent()

OPINIONS = {
    "POSITIVE": [
        "An absolute delight from the first minute to the last.",
        "The staff were wonderful and made us feel at home.",
        "A warm, funny and beautifully acted film.",
        "It works perfectly, and I love the design.",
    ],
    "NEGATIVE": [
        "The plot is thin and the jokes fall flat.",
        "It broke within a week and nobody would help.",
        "Clumsy, dull and far too long.",
        "The food was cold and the service was terrible.",
    ],
}
CAPITALS = {"Italy": "rome", "Germany": "berlin", "Spain": "madrid", "Russia": "moscow"}
CLOZES = {
    "Thank you very [MASK].": "much",
    "Once upon a [MASK], there was a king.": "time",
    "She lives in the United [MASK] of America.": "states",
    "They flew from Los [MASK] to New York.": "angeles",
}
COLOURS = ["red", "green", "blue", "yellow", "white"]
FILLER = ["The tide came in at noon.", "Gulls circled the harbour.", "Nets lay drying on the quay."]


def sentence_count() -> int:
    """Mostly a sentence, sometimes a paragraph, rarely more than the model reads at once."""
    return random.choices([1, 8, 70], weights=[80, 15, 5])[0]


def review() -> tuple[str, str]:
    label = random.choice(list(OPINIONS))
    return " ".join(random.choices(OPINIONS[label], k=sentence_count())), label


class HttpClient(FastHttpUser):
    weight = 3
    wait_time = between(0.1, 1)

    @task(10)
    def classify(self) -> None:
        texts, labels = zip(*(review() for _ in range(random.choice([1, 1, 1, 4]))), strict=True)
        self.expect(
            "classify", "sentiment", texts, lambda rs: tuple(r["label"] for r in rs) == labels
        )

    @task(4)
    def rank(self) -> None:
        country, capital = random.choice(list(CAPITALS.items()))
        passages = [f"{capital.title()} is the capital of {country}.", *FILLER]
        pairs = [{"text": f"What is the capital of {country}?", "text_pair": p} for p in passages]
        self.expect(
            "regress", "relevance", pairs, lambda rs: max(rs, key=lambda r: r["score"]) is rs[0]
        )

    @task(3)
    def answer(self) -> None:
        colour, sentences = random.choice(COLOURS), random.choices(FILLER, k=sentence_count())
        sentences.insert(random.randint(0, len(sentences)), f"The boat was painted {colour}.")
        item = {"question": "What colour was the boat painted?", "context": " ".join(sentences)}
        self.expect("answer", "answers", item, lambda rs: rs[0]["answers"][0]["text"] == colour)

    @task(3)
    def fill_mask(self) -> None:
        text, word = random.choice(list(CLOZES.items()))
        self.expect(
            "fill-mask", "masks", text, lambda rs: rs[0]["text"] == text.replace("[MASK]", word)
        )

    def expect(
        self, route: str, model: str, inputs: object, is_right: Callable[[list], bool]
    ) -> None:
        body = {"model": model, "inputs": inputs}
        with self.client.post(f"/v1/{route}", json=body, catch_response=True) as response:
            if response.status_code == 200 and not is_right(response.json()["results"]):
                response.failure("wrong answer")


@events.init_command_line_parser.add_listener
def add_grpc_port(parser) -> None:
    parser.add_argument("--grpc-port", type=int, default=8001, help="On the machine of --host.")


class GrpcClient(User):
    wait_time = between(0.1, 1)

    def on_start(self) -> None:
        port = self.environment.parsed_options.grpc_port
        self.client = InferenceServerClient(f"{urlsplit(self.host).hostname}:{port}")

    def on_stop(self) -> None:
        self.client.close()

    @task
    def classify(self) -> None:
        text, label = review()
        tensor = InferInput("text", [1], "BYTES").set_data_from_numpy(np.array([text], object))
        with self.environment.events.request.measure("gRPC", "sentiment"):
            result = self.client.infer("sentiment", [tensor], client_timeout=60)
            if result.as_numpy("label")[0].decode() != label:
                raise ValueError("wrong answer")
